"""The HTTP server: who may ask, within what limits, and which plugin answers."""
