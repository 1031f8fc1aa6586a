"""Timing devices, and predicting a layout's speed from that."""
