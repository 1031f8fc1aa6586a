"""Has the engine give up a decode on the CPU, between two operations, once a flag is set."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from moorage.plugins.llama.bindings import engine_log
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.loading.session import Session

_LIBC = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
_is_set = ctypes.cast(_LIBC.strlen, llama.ggml_abort_callback)
"""The flag is read as a string of no letter or one. A Python function would take the GIL for each node."""


@contextmanager
def aborting(session: Session, flag: bytearray) -> Iterator[None]:
    """The engine reports an abort as an error, so its log is muted once the flag is set."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(flag))
    llama.llama_set_abort_callback(session.context, _is_set, ctypes.c_void_p(address))
    try:
        with engine_log.capture() as log:
            log.is_muted = lambda: bool(flag[0])
            yield
    finally:
        llama.llama_set_abort_callback(session.context, llama.ggml_abort_callback(), ctypes.c_void_p())
