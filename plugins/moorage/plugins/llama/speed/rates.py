"""How fast a device does each kind of a model's work, timed on small graphs."""

from msgspec import Struct

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.speed.bench import MOST_TENSORS, Bench
from moorage.sdk import MIB

PROMPT_TOKENS = 512

_SHORT_PROMPT = 128
_WEIGHT_BYTES = 160 * MIB
"""More than the caches of most devices hold, as a model is."""
_HEADS, _DECODE_HEADS = 4, 32
_SMALL_OPERATIONS = 64
_SECONDS = 0.25


class WeightRates(Struct, frozen=True):
    """The seconds that one weight of a given type takes."""

    decode: float
    """For one decoded token, which is bound by memory bandwidth."""
    prefill: float
    """For each token of a prompt, which is bound by arithmetic."""
    upload: float


class DeviceRates(Struct, frozen=True):
    operation: float
    """The seconds that any node of a graph takes, however small."""
    prefill_attention: float
    """The seconds for a prompt's token to attend to one other, for each element of its query."""
    decode_attention: float
    """The same for a token by itself."""


def time_weights(device: int, type_id: int, width: int, repacks: bool, threads: int) -> WeightRates:
    """Time square matrices of that width, because a small matrix costs more for each weight."""
    matrices = min(-(-_WEIGHT_BYTES // (width * ggml.row_size(type_id, width))), MOST_TENSORS - 1)
    with Bench(device, threads, _SECONDS) as bench:
        weights = [bench.matrix(type_id, width, width) for _ in range(matrices)]
        bench.allocate(bench.buffer_type_for(type_id, width, repacks=repacks))
        upload = bench.fill(weights)
        decode = bench.products(weights, width, 1) / len(weights)
        prefill = bench.products(weights[:1], width, _SHORT_PROMPT) / _SHORT_PROMPT
        # That was too little work to time a quick device.
        if prefill * PROMPT_TOKENS * len(weights) < _SECONDS:
            prefill = bench.products(weights, width, PROMPT_TOKENS) / len(weights) / PROMPT_TOKENS
    return WeightRates(*(seconds / width**2 for seconds in (decode, prefill, upload)))


def time_device(device: int, head: int, threads: int) -> DeviceRates:
    f16, f32 = ggml.type_named("f16"), ggml.type_named("f32")
    with Bench(device, threads, _SECONDS) as bench:
        small = [bench.matrix(f16, 256, 32) for _ in range(_SMALL_OPERATIONS)]
        query, cache = (
            bench.cube(f32, head, PROMPT_TOKENS, _HEADS),
            bench.cube(f16, head, _HEADS, PROMPT_TOKENS),
        )
        single = bench.cube(f32, head, 1, _DECODE_HEADS)
        mask, single_mask = (bench.matrix(f16, PROMPT_TOKENS, queries) for queries in (PROMPT_TOKENS, 1))
        bench.allocate(ggml.device_buffer_type(device))
        bench.fill([*small, query, single, cache, mask, single_mask])
        operation = bench.products(small, 256, 1) / _SMALL_OPERATIONS
        prefill = bench.attention(query, [(cache, cache)], mask) / (_HEADS * PROMPT_TOKENS)
        decode = bench.attention(single, [(cache, cache)], single_mask) / _DECODE_HEADS
    return DeviceRates(operation, prefill / (head * PROMPT_TOKENS), decode / (head * PROMPT_TOKENS))
