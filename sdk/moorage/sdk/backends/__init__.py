"""Backends for the llama engine, as they lie on disk. Nothing here loads one.

A backend is either linked into the installed engine, or a folder with a ggml module in it. A device
provider calls `find_backends` for its own kind; the engine asks `modules_of` what to open.
"""

from moorage.core.devices.matching import bind, environment_for
from moorage.sdk.backends._cuda import has_machine_code, parse_version
from moorage.sdk.backends._engine import (
    ENGINE,
    ENGINE_PACKAGE,
    engine_version,
    kind_of_module,
    linked_kinds,
    module_name,
)
from moorage.sdk.backends._folders import RECORD_NAME, UNKNOWN_KIND, BuildRecord, read_folder, read_record
from moorage.sdk.backends._search import (
    all_backends,
    cards_to_compile_for,
    claim,
    combine,
    find_backends,
    install_folder,
    kinds_of,
    modules_of,
    retired_folder,
)

__all__ = [
    "ENGINE",
    "ENGINE_PACKAGE",
    "RECORD_NAME",
    "UNKNOWN_KIND",
    "BuildRecord",
    "all_backends",
    "bind",
    "cards_to_compile_for",
    "claim",
    "combine",
    "engine_version",
    "environment_for",
    "find_backends",
    "has_machine_code",
    "install_folder",
    "kind_of_module",
    "kinds_of",
    "linked_kinds",
    "module_name",
    "modules_of",
    "parse_version",
    "read_folder",
    "read_record",
    "retired_folder",
]
