"""Tiny random checkpoints of each family, in its published form, with what `transformers` makes of them."""
