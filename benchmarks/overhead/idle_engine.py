"""A plugin that takes the computing out of the engine, and times everything else.

All that lies between two decodes still runs: the samplers, the batcher, the reply's parser, the messages to
the server, and whatever the runner's other threads take from the decode thread.
"""

import ctypes
import os
import time

from moorage.sdk import hookimpl

STEP_SECONDS = 0.005
"""What a GPU takes. The wait lets the other threads run, as a real decode does."""
TIMINGS = "IDLE_ENGINE_TIMINGS"
"""The variable that names a file for each step's record: its tokens, and the seconds since the last."""
VOCABULARY = "IDLE_ENGINE_VOCABULARY"
_MOST_ROWS = 64


@hookimpl(tryfirst=True)
def moorage_load_backend() -> None:
    """Replace two functions of the bindings, and leave the loading to the real plugin."""
    import numpy as np

    from moorage.plugins.llama.native import llama

    logits = np.random.default_rng(0).standard_normal((_MOST_ROWS, int(os.environ[VOCABULARY])), np.float32)
    logits[:, :1024] = -20  # Control tokens and bare bytes: no reply ends early.
    pointer = logits.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    timings = os.open(os.environ[TIMINGS], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    returned = time.perf_counter()

    def decode(context: object, batch: llama.llama_batch) -> int:
        nonlocal returned
        os.write(timings, f"{batch.n_tokens} {time.perf_counter() - returned}\n".encode())
        time.sleep(STEP_SECONDS)
        returned = time.perf_counter()
        return 0

    vars(llama).update(llama_decode=decode, llama_get_logits=lambda context: pointer)
