"""Memory by device where the engine's own count cannot be read: from its log and the tensors' sizes."""

import re

from msgspec import structs

from moorage.plugins.llama.loading.session import Session
from moorage.plugins.llama.loading.tally import Tally
from moorage.plugins.llama.loading.weights import Weights
from moorage.sdk import CPU, MIB
from moorage.sdk.gguf import read_header

_CACHE_LINE = re.compile(r"layer +\d+: dev = (?P<device>\S+)|: size = +(?P<total>[\d.]+) MiB")


def estimate(tally: Tally, session: Session, *, with_weights: bool) -> None:
    tally.estimated = True
    log = session.log.text
    tally.compute += tally.logged(log, "compute")
    if session.weights.dry:  # Its log gives every buffer of weights and cache as empty.
        _add_caches(tally, log)
    else:
        tally.kv += tally.logged(log, "KV|RS|state|rotation")
    if with_weights and session.weights.dry:
        _add_weights(tally, session.weights)
    elif with_weights:
        tally.weights += tally.logged(session.weights.log.text, "model")


def _add_weights(tally: Tally, weights: Weights) -> None:
    tensors = {tensor.name: tensor for path in weights.files for tensor in read_header(path).tensors}
    output_on_gpu = tally.id_of_name(weights.layer_devices[-1]) != CPU
    if output_on_gpu and "output_norm.weight" in tensors and "token_embd.weight" in tensors:
        # A model that ties its output to its input embeddings gets a second copy of them there.
        tensors.setdefault(
            "output.weight", structs.replace(tensors["token_embd.weight"], name="output.weight")
        )
    tally.add_tensors(tensors.values(), weights)


def _add_caches(tally: Tally, log: str) -> None:
    """A cache logs each of its layers' devices, then its size, which they are taken to share equally."""
    devices: list[str] = []
    for line in _CACHE_LINE.finditer(log):
        if line["device"]:
            devices.append(tally.id_of_name(line["device"]))
            continue
        for device in devices:
            tally.kv[device] += round(float(line["total"]) * MIB / len(devices))
        devices.clear()
