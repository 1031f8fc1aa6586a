"""The engine's log. It goes to stderr, which core keeps for crash reports, and a caller may read along.

Debug lines never reach stderr: some of them quote prompts.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from moorage.plugins.llama.bindings.native import llama
from moorage.sdk import Warned

_DEBUG, _INFO, _WARNING, _ERROR, _CONTINUED = range(1, 6)
_STDERR = 2
_QUALITY_WARNINGS = {
    "GENERATION QUALITY WILL BE DEGRADED": "The model's file names no pre-tokenizer, so it answers worse.",
    "bad special token": "The model's file names a special token that is not in its vocabulary.",
    "please reconvert model": "The model's vocabulary lacks its mask token.",
}
_REMEDY = "Get it from a current converter."


class CapturedLog:
    """What the engine logged on one thread, during one call."""

    def __init__(self, echo: bool) -> None:
        self.echo = echo
        self.is_muted: Callable[[], bool] = bool
        self.entries: list[tuple[int, bytes]] = []

    @property
    def text(self) -> str:
        return b"".join(text for _, text in self.entries).decode(errors="replace")

    @property
    def errors(self) -> list[str]:
        return [text.decode(errors="replace").strip() for level, text in self.entries if level == _ERROR]

    @property
    def quality_warnings(self) -> list[Warned]:
        """The engine's warnings that mean worse answers. Its API does not report these conditions."""
        return [
            Warned("model_degraded", f"{meaning} {_REMEDY}")
            for sign, meaning in _QUALITY_WARNINGS.items()
            if sign in self.text
        ]


class _ThreadState(threading.local):
    captured: CapturedLog | None = None
    level = _INFO


_state = _ThreadState()


@contextmanager
def capture(*, echo: bool = True) -> Iterator[CapturedLog]:
    """Record this thread's lines. Without `echo`, only errors also go to stderr."""
    outer, captured = _state.captured, CapturedLog(echo)
    _state.captured = captured
    try:
        yield captured
    finally:
        _state.captured = outer


def _receive(level: int, text: bytes, _user_data: object) -> None:
    if level == _CONTINUED:
        level = _state.level
    _state.level = level
    captured = _state.captured
    if captured is not None:
        captured.entries.append((level, text))
        if captured.is_muted():
            return
    if level == _ERROR or (level != _DEBUG and (captured is None or captured.echo)):
        with suppress(OSError):  # Nobody is left to read it.
            os.write(_STDERR, text)


# On an abort the engine would attach a debugger, whose slow, long backtrace pushes the cause out of sight.
os.environ.setdefault("GGML_NO_BACKTRACE", "1")
callback = llama.llama_log_callback(_receive)
llama.llama_log_set(callback, ctypes.c_void_p())
# The engine's destructors may log after the interpreter has gone.
atexit.register(llama.llama_log_set, llama.llama_log_callback(), ctypes.c_void_p())
