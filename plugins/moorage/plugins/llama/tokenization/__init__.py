"""The model's own tokenizer."""
