"""Model stores in Ollama's layout: manifests by name, and blobs by their SHA-256."""

from moorage.sdk.store._contents import StoredMessage
from moorage.sdk.store._hashing import hash_file
from moorage.sdk.store._manifest import DIGEST, MAX_TEXT_BYTES, Layer, Manifest, blob_name, digest_of
from moorage.sdk.store._modelfile import read_options, render_modelfile, render_parameters
from moorage.sdk.store._names import DEFAULT_HOST, DEFAULT_OWNER, DEFAULT_TAG, HUB_HOST, Name
from moorage.sdk.store._reader import StoreReader
from moorage.sdk.store._records import TranslationRecord
from moorage.sdk.store._store import DiskError, Store, Workspace

__all__ = [
    "DEFAULT_HOST",
    "DEFAULT_OWNER",
    "DEFAULT_TAG",
    "DIGEST",
    "HUB_HOST",
    "MAX_TEXT_BYTES",
    "DiskError",
    "Layer",
    "Manifest",
    "Name",
    "Store",
    "StoreReader",
    "StoredMessage",
    "TranslationRecord",
    "Workspace",
    "blob_name",
    "digest_of",
    "hash_file",
    "read_options",
    "render_modelfile",
    "render_parameters",
]
