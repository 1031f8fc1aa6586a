"""Lets a long task be a plain coroutine that reports as it goes."""

from moorage.core.progress import Report, reporting

__all__ = ["Report", "reporting"]
