"""Backends for the llama engine, as they lie on disk. Nothing here loads one.

A backend is either linked into the installed engine, or a folder with a ggml module in it. A device
provider calls `find_backends` for its own kind; the engine asks `modules_of` what to open.
"""

from moorage.sdk.backends.engine import (
    ENGINE,
    ENGINE_PACKAGE,
    engine_libraries,
    engine_version,
    kind_of_module,
    linked_kinds,
    module_name,
)
from moorage.sdk.backends.folders import (
    RECORD_NAME,
    UNKNOWN_KIND,
    BuildRecord,
    read_folder,
    read_record,
    rebuild_remedy,
)
from moorage.sdk.backends.remote import (
    ENDPOINTS_VARIABLE,
    hide_workers,
    may_reach,
    remote_endpoints,
    remote_uuid,
    workers_are_hidden,
)
from moorage.sdk.backends.search import (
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
    "ENDPOINTS_VARIABLE",
    "ENGINE",
    "ENGINE_PACKAGE",
    "RECORD_NAME",
    "UNKNOWN_KIND",
    "BuildRecord",
    "all_backends",
    "cards_to_compile_for",
    "claim",
    "combine",
    "engine_libraries",
    "engine_version",
    "find_backends",
    "hide_workers",
    "install_folder",
    "kind_of_module",
    "kinds_of",
    "linked_kinds",
    "may_reach",
    "module_name",
    "modules_of",
    "read_folder",
    "read_record",
    "rebuild_remedy",
    "remote_endpoints",
    "remote_uuid",
    "retired_folder",
    "workers_are_hidden",
]
