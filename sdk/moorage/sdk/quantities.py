"""Durations, sizes, counts and addresses, read as the config file reads them."""

from moorage.core.config.address import format_address, parse_listen
from moorage.core.config.quantities import QuantityError, parse_bytes, parse_count, parse_seconds

__all__ = ["QuantityError", "format_address", "parse_bytes", "parse_count", "parse_listen", "parse_seconds"]
