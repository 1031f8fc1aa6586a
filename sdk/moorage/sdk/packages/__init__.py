"""Fetches Python packages and the engine's source from the user's own index, through their pip or uv.

Nothing here changes the environment that Moorage runs in: what arrives is kept under `engine_cache()`.
"""

from moorage.sdk.packages._cache import engine_cache, make_once
from moorage.sdk.packages._installers import install_packages, reinstall_command
from moorage.sdk.packages._source import engine_source, given_source
from moorage.sdk.packages._wheels import Link, download_packages, find_wheel

__all__ = [
    "Link",
    "download_packages",
    "engine_cache",
    "engine_source",
    "find_wheel",
    "given_source",
    "install_packages",
    "make_once",
    "reinstall_command",
]
