"""Which plugins guard requests. A server never runs without one of those."""

import re
from importlib.util import find_spec
from pathlib import Path

AUTHENTICATE, WRAP_REQUEST = GUARD_HOOKS = "moorage_authenticate", "moorage_wrap_request"

_GUARD_NAME = re.compile(rb"moorage_(auth|wrap)")
"""Only the start of each name, since a plugin may have failed because it misspells the rest."""


def may_guard(module: str) -> bool:
    """Whether a plugin that cannot be imported would have guarded requests, judged by its package's source.

    Without any source to read, it is taken to be a guard.
    """
    try:
        spec = find_spec(module.partition(".")[0])
        if spec is None:
            return True
        folders = spec.submodule_search_locations
        files = (
            [f for each in folders for f in Path(each).rglob("*.py")]
            if folders
            else [Path(spec.origin or "")]
        )
        sources = [file.read_bytes() for file in files if file.suffix == ".py"]
    except (OSError, ValueError):
        return True
    return not sources or any(map(_GUARD_NAME.search, sources))
