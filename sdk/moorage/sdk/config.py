"""The config file itself, for a plugin that checks or describes it."""

from moorage.core.config.document import name_key
from moorage.core.config.loading import default_path
from moorage.core.config.tables import File
from moorage.core.server.preflight import start_problems

__all__ = ["File", "default_path", "name_key", "start_problems"]
