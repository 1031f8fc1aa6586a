"""Shortens the start of a process, most of which goes to importing modules."""

import atexit
import gc
import importlib
import sys
from threading import get_ident
from types import ModuleType

_USUAL_THRESHOLD = gc.get_threshold()[0]
_STARTING_THRESHOLD = 100_000


def begin() -> None:
    """Call it before a program's imports. They leave little garbage, so it is collected less often."""
    gc.set_threshold(_STARTING_THRESHOLD)
    atexit.register(gc.freeze)  # or the interpreter's exit would walk every module several times
    # httpx imports its own command line if it can, and that takes longer than the rest of it.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def settle() -> None:
    """Call it once a long-lived process is ready. No later collection walks what it has made so far."""
    gc.freeze()
    gc.set_threshold(_USUAL_THRESHOLD)


def import_without(module: str, optional: str) -> ModuleType:
    """Import `module` as if the package `optional` were not installed. Other threads still find that."""
    thread = get_ident()

    class Hider:
        def find_spec(self, name: str, *_: object) -> None:
            if name == optional and get_ident() == thread:
                raise ModuleNotFoundError(name=name)

    hider = Hider()
    sys.meta_path = [hider, *sys.meta_path]  # type: ignore[list-item]
    try:
        return importlib.import_module(module)
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not hider]  # type: ignore[comparison-overlap]
