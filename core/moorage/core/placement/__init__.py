"""Decides where a model goes: asks a planner for each backend, checks its answer, and picks the best."""
