"""The log is off in a command, which speaks for itself. One that runs as a service turns it on."""

from moorage.core.logs import set_log_level

__all__ = ["set_log_level"]
