"""Writing a GGUF file again with smaller weights."""

import ctypes
import os
from pathlib import Path

from moorage.plugins.llama.bindings import engine_log
from moorage.plugins.llama.bindings.failures import explain
from moorage.plugins.llama.bindings.native import llama
from moorage.sdk import MIB, BadRequestError

QUANTIZATIONS = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
"""Those that need no importance matrix."""

_WORKING_MEMORY = 32 * MIB
_MOST_THREADS = 16


def quantize(source: str, target: str, quantization: str) -> None:
    """Work on a few rows at a time, so memory does not grow with the model. A failure leaves no file."""
    params = llama.llama_model_quantize_default_params()
    params.ftype = _file_type(quantization)
    params.max_buf_size = _WORKING_MEMORY
    params.nthread = min(_usable_processors(), _MOST_THREADS)
    with engine_log.capture(echo=False) as log:
        status = llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params))
    if status != 0:
        Path(target).unlink(missing_ok=True)
        remedy = "Start from F32, F16 or BF16 weights, and check that the disk has room."
        raise explain(log, f"The model could not be quantised to {quantization}", remedy)


def _file_type(quantization: str) -> int:
    name = quantization.upper()
    if name not in QUANTIZATIONS:
        raise BadRequestError(
            f'"{quantization}" is not a quantisation that the engine can make.',
            f"Use one of {', '.join(QUANTIZATIONS)}.",
        )
    return int(getattr(llama, "LLAMA_FTYPE_ALL_F32" if name == "F32" else f"LLAMA_FTYPE_MOSTLY_{name}"))


def _usable_processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
