"""A plugin that takes the computing out of the engine, and times everything else.

All that lies between two decodes still runs: the samplers, the batcher, the reply's parser, the messages to
the server, and whatever the runner's other threads take from the decode thread.
"""

import ctypes
import hashlib
import os
import time
from collections.abc import Callable
from itertools import cycle

from moorage.sdk import hookimpl

STEP_SECONDS = 0.005
"""What a GPU takes. The wait lets the other threads run, as a real decode does."""
TIMINGS = "IDLE_ENGINE_TIMINGS"
"""The variable that names a file for each step's record: its tokens, and the seconds since the last."""
VOCABULARY = "IDLE_ENGINE_VOCABULARY"
WAIT = "IDLE_ENGINE_WAIT"
"""How a step waits. CUDA's driver keeps the core busy by default; a sleep also leaves its caches cold."""
_MOST_ROWS, _SHIFTS = 64, 1000
_TRIAL_ROUNDS = 20_000


@hookimpl(tryfirst=True)
def moorage_load_backend() -> None:
    """Replace two functions of the bindings, and leave the loading to the real plugin."""
    import numpy as np

    from moorage.plugins.llama.bindings.native import llama

    random = np.random.default_rng(0)
    logits = random.standard_normal((_MOST_ROWS, int(os.environ[VOCABULARY])), np.float32)
    logits[:, : _SHIFTS + 300] = -20  # Control tokens and bare bytes: no reply ends early.
    # Each step reads the rows from another offset. Otherwise the text would repeat, and be drafted.
    starts = (logits.ravel()[shift:] for shift in random.permutation(_SHIFTS))
    pointers = cycle([start.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) for start in starts])
    unmasked = logits.copy()
    timings = os.open(os.environ[TIMINGS], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    wait = _spinner() if os.environ[WAIT] == "spins" else lambda: time.sleep(STEP_SECONDS)
    returned = time.perf_counter()

    def decode(context: object, batch: llama.llama_batch) -> int:
        nonlocal returned
        os.write(timings, f"{batch.n_tokens} {time.perf_counter() - returned}\n".encode())
        if np.isinf(logits[:, 2000]).any():  # A grammar has masked a row in place.
            logits[:] = unmasked
        wait()
        returned = time.perf_counter()
        return 0

    vars(llama).update(llama_decode=decode, llama_get_logits=lambda context: next(pointers))


def _spinner() -> Callable[[], object]:
    """A loop of about one step, outside the interpreter and its lock."""
    started = time.perf_counter()
    hashlib.pbkdf2_hmac("sha256", b"", b"", _TRIAL_ROUNDS)
    rounds = int(_TRIAL_ROUNDS * STEP_SECONDS / (time.perf_counter() - started))
    return lambda: hashlib.pbkdf2_hmac("sha256", b"", b"", rounds)
