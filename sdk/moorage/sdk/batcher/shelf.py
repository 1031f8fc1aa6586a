"""The names under which 0.1 released `host_cache`."""

from moorage.sdk.batcher.host_cache import HostKVCache as Shelf
from moorage.sdk.batcher.host_cache import Saved

__all__ = ["Saved", "Shelf"]
