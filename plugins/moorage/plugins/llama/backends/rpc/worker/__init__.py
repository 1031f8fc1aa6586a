"""`moorage worker`: a supervisor in front of ggml's RPC server.

That server takes one client at a time, and has no timeouts. So the supervisor answers status queries itself,
and relays each RPC connection to a child process that serves nobody else while the connection lasts.
"""
