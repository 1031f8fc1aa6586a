"""For a plugin that starts an engine itself: which device is which, and how to hide the others."""

from moorage.core.devices.matching import bind, environment_for

__all__ = ["bind", "environment_for"]
