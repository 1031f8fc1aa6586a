"""Backends for the llama engine, as they lie on disk. Nothing here loads one.

A backend is either linked into the installed engine, or a folder with a ggml module in it. A device
provider calls `find_backends` for its own kind.
"""

from moorage.core.devices.matching import bind, environment_for
from moorage.sdk.backends._engine import (
    ENGINE,
    ENGINE_PACKAGE,
    engine_version,
    kind_of_module,
    linked_kinds,
    module_name,
)
from moorage.sdk.backends._folders import UNKNOWN_KIND, BuildRecord, read_folder
from moorage.sdk.backends._search import all_backends, find_backends, install_folder, retired_folder

__all__ = [
    "ENGINE",
    "ENGINE_PACKAGE",
    "UNKNOWN_KIND",
    "BuildRecord",
    "all_backends",
    "bind",
    "engine_version",
    "environment_for",
    "find_backends",
    "install_folder",
    "kind_of_module",
    "linked_kinds",
    "module_name",
    "read_folder",
    "retired_folder",
]
