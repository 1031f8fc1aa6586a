"""The config file: its place and layout, how it spells quantities, and the settings of model sources."""

from moorage.core.config.document import name_key
from moorage.core.config.loading import default_path
from moorage.core.config.quantities import QuantityError, parse_count, parse_seconds
from moorage.core.config.tables import File
from moorage.core.server.preflight import start_problems
from moorage.sdk._store_settings import StoreSettings

__all__ = [
    "File",
    "QuantityError",
    "StoreSettings",
    "default_path",
    "name_key",
    "parse_count",
    "parse_seconds",
    "start_problems",
]
