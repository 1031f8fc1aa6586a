"""Estimates memory by device from the engine's log and the tensors' sizes.

`llama.h` gives no sizes of buffers. This is used only where `abi.memory_breakdown` cannot be called.
"""

import re

from msgspec import structs

from moorage.plugins.llama.loading.memory_usage import MemoryUsage
from moorage.plugins.llama.loading.session import Session
from moorage.plugins.llama.loading.weights import Weights
from moorage.sdk import CPU, MIB
from moorage.sdk.gguf import read_header

_CACHE_LINE = re.compile(r"layer +\d+: dev = (?P<device>\S+)|: size = +(?P<total>[\d.]+) MiB")


def estimate(usage: MemoryUsage, session: Session, *, with_weights: bool) -> None:
    usage.estimated = True
    log = session.log.text
    usage.compute += usage.logged(log, "compute")
    if session.weights.dry:  # Its log gives every buffer of weights and cache as empty.
        _add_caches(usage, log)
    else:
        usage.kv += usage.logged(log, "KV|RS|state|rotation")
    if with_weights and session.weights.dry:
        _add_weights(usage, session.weights)
    elif with_weights:
        usage.weights += usage.logged(session.weights.log.text, "model")


def _add_weights(usage: MemoryUsage, weights: Weights) -> None:
    tensors = {tensor.name: tensor for path in weights.files for tensor in read_header(path).tensors}
    output_on_gpu = usage.id_of_name(weights.layer_devices[-1]) != CPU
    if output_on_gpu and "output_norm.weight" in tensors and "token_embd.weight" in tensors:
        # A model that ties its output to its input embeddings gets a second copy of them there.
        tensors.setdefault(
            "output.weight", structs.replace(tensors["token_embd.weight"], name="output.weight")
        )
    usage.add_tensors(tensors.values(), weights)


def _add_caches(usage: MemoryUsage, log: str) -> None:
    """A cache logs each of its layers' devices, then its size, which they are taken to share equally."""
    devices: list[str] = []
    for line in _CACHE_LINE.finditer(log):
        if line["device"]:
            devices.append(usage.id_of_name(line["device"]))
            continue
        for device in devices:
            usage.kv[device] += round(float(line["total"]) * MIB / len(devices))
        devices.clear()
