"""The earlier name of `reader.py`, and of its class."""

from moorage.sdk.store.reader import StoreReader as Shelf
from moorage.sdk.store.reader import read_manifest, stamp_if_there

__all__ = ["Shelf", "read_manifest", "stamp_if_there"]
