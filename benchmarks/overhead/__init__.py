"""The runner's own time in each step, with an engine that does nothing."""
