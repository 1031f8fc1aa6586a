"""Text files, read as the config file is read."""

from moorage.core.config.text import decode_text

__all__ = ["decode_text"]
