"""How models write thinking and tool calls: each way has a reader, and a grammar that enforces it."""
