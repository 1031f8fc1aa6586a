"""Child processes. Whatever touches a driver or an engine runs in one, so its crash is only a verdict."""

from moorage.core.children.pool import Children

__all__ = ["Children"]
