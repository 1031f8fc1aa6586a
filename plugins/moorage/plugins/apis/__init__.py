"""The four HTTP APIs. Each is a plugin of its own, and the modules beside them hold what they share."""
