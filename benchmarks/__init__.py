"""Measurements of speed and memory. None is a test: run them on a quiet machine."""
