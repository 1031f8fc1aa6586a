"""The engine's libraries. Import the bindings from here, never from `llama_cpp` itself.

Importing this module loads the libraries, and touches no driver.
"""

import ctypes
import importlib
import importlib.util
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["bind", "import_bindings", "llama"]

_PACKAGE = "llama_cpp"
_importing = threading.Lock()


def import_bindings(name: str) -> ModuleType:
    """Import one module of llama-cpp-python without running the package's `__init__`.

    That would bring in its high-level classes, Jinja and a disk cache, which cost every child time and
    memory. The package is left unimported, so a plugin that wants the whole of it still gets it.
    """
    with _importing:
        if _PACKAGE in sys.modules:
            return importlib.import_module(f"{_PACKAGE}.{name}")
        spec = importlib.util.find_spec(_PACKAGE)
        if spec is None:
            raise ModuleNotFoundError("llama-cpp-python is not installed", name=_PACKAGE)
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        try:
            return importlib.import_module(f"{_PACKAGE}.{name}")
        finally:
            del sys.modules[_PACKAGE]


if TYPE_CHECKING:
    from llama_cpp import llama_cpp as llama
else:
    llama = import_bindings("llama_cpp")

# The wheel holds several copies of each ggml library, and each copy has a registry of its own. Only a symbol
# found through libllama's handle is sure to belong to the registry that models use.
_libraries: list[ctypes.CDLL] = [llama._lib]
if sys.platform == "win32":  # There a handle does not reach into dependencies, and each library is one file.
    _libraries += [ctypes.CDLL(str(Path(llama._base_path, name))) for name in ("ggml.dll", "ggml-base.dll")]


def bind(name: str, result: Any, *arguments: Any) -> Any:
    """A function of libllama or of the ggml that it uses. Raises `AttributeError` if there is none."""
    for library in _libraries:
        if hasattr(library, name):
            return ctypes.CFUNCTYPE(result, *arguments)((name, library))
    raise AttributeError(f"The engine has no function {name}.")
