"""How fast a device does each kind of a model's work, timed on small graphs with the engine's kernels."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, c_int, c_void_p, create_string_buffer
from itertools import count, takewhile

from msgspec import Struct

from moorage.plugins.llama import ggml
from moorage.sdk import MIB, OutOfMemoryError

PROMPT_TOKENS = 512

_SHORT_PROMPT = 128
_WEIGHT_BYTES = 160 * MIB
"""More than the caches of most devices hold, as a model is."""
_HEADS, _DECODE_HEADS = 4, 32
_SMALL_OPERATIONS = 64
_MOST_TENSORS = 1024
_LEAST_RUNS, _SECONDS = 3, 0.25


class WeightRates(Struct, frozen=True):
    """Of one type of weights. Each is in seconds a weight."""

    decode: float
    """For one token, which waits for memory."""
    prefill: float
    """For each token of a prompt, which waits for arithmetic."""
    upload: float


class DeviceRates(Struct, frozen=True):
    operation: float
    """The seconds that any node of a graph takes, however small."""
    prefill_attention: float
    """The seconds for a prompt's token to attend to one other, for each element of its query."""
    decode_attention: float
    """The same for a token by itself."""


def time_weights(device: int, type_id: int, width: int, threads: int) -> WeightRates:
    """On square matrices of that width: a small one costs more for each weight."""
    matrices = min(-(-_WEIGHT_BYTES // (width * ggml.row_size(type_id, width))), _MOST_TENSORS - 1)
    with _bench(device, threads) as bench:
        weights = [bench.matrix(type_id, width, width) for _ in range(matrices)]
        bench.allocate(bench.buffer_type_for(type_id, width))
        upload = bench.fill(weights)
        decode = bench.products(weights, width, 1) / len(weights)
        prefill = bench.products(weights[:1], width, _SHORT_PROMPT) / _SHORT_PROMPT
        if prefill * PROMPT_TOKENS * len(weights) < _SECONDS:  # A quick device was hardly put to work.
            prefill = bench.products(weights, width, PROMPT_TOKENS) / len(weights) / PROMPT_TOKENS
    return WeightRates(*(seconds / width**2 for seconds in (decode, prefill, upload)))


def time_device(device: int, head: int, threads: int) -> DeviceRates:
    f16, f32 = ggml.type_named("f16"), ggml.type_named("f32")
    with _bench(device, threads) as bench:
        small = [bench.matrix(f16, 256, 32) for _ in range(_SMALL_OPERATIONS)]
        query, cache = (bench.cube(kind, head, PROMPT_TOKENS, _HEADS) for kind in (f32, f16))
        single = bench.cube(f32, head, 1, _DECODE_HEADS)
        mask, single_mask = (bench.matrix(f16, PROMPT_TOKENS, queries) for queries in (PROMPT_TOKENS, 1))
        bench.allocate(ggml.device_buffer_type(device))
        bench.fill([*small, query, single, cache, mask, single_mask])
        operation = bench.products(small, 256, 1) / _SMALL_OPERATIONS
        prefill = bench.attention(query, cache, mask) / (_HEADS * PROMPT_TOKENS)
        decode = bench.attention(single, cache, single_mask) / _DECODE_HEADS
    return DeviceRates(operation, prefill / (head * PROMPT_TOKENS), decode / (head * PROMPT_TOKENS))


@contextmanager
def _bench(device: int, threads: int) -> Iterator["_Bench"]:
    with ExitStack() as cleanup:
        yield _Bench(device, threads, cleanup)


class _Bench:
    """One started device, with the tensors that are made on it."""

    def __init__(self, device: int, threads: int, cleanup: ExitStack) -> None:
        self._device, self._cleanup = device, cleanup
        self._backend = _made(ggml.device_start(device, None))
        cleanup.callback(ggml.stop, self._backend)
        self._registry = ggml.device_registry(device)
        if setter := ggml.registry_function(
            self._registry, "ggml_backend_set_n_threads", None, c_void_p, c_int
        ):
            setter(self._backend, threads)
        self._context = _new_context(cleanup)

    def matrix(self, kind: int, width: int, rows: int) -> int:
        return ggml.new_matrix(self._context, kind, width, rows)

    def cube(self, kind: int, *shape: int) -> int:
        return ggml.new_cube(self._context, kind, *shape)

    def buffer_type_for(self, kind: int, width: int) -> int:
        """As a load chooses it: the CPU repacks some types for quicker kernels."""
        listing = ggml.registry_function(
            self._registry, "ggml_backend_dev_get_extra_bufts", POINTER(c_void_p), c_void_p
        )
        extras = listing(self._device) if listing else None
        for buffer_type in takewhile(bool, (extras[index] for index in count())) if extras else ():
            with ExitStack() as cleanup:
                context = _new_context(cleanup)
                weights = ggml.new_matrix(context, kind, width, 64)
                cleanup.callback(ggml.free_buffer, _made(ggml.allocate_tensors_as(context, buffer_type)))
                inputs = ggml.new_matrix(context, ggml.type_named("f32"), width, PROMPT_TOKENS)
                if ggml.supports_operation(self._backend, ggml.mul_mat(context, weights, inputs)):
                    return int(buffer_type)
        return ggml.device_buffer_type(self._device)

    def allocate(self, buffer_type: int) -> None:
        self._cleanup.callback(ggml.free_buffer, _made(ggml.allocate_tensors_as(self._context, buffer_type)))

    def fill(self, tensors: list[int]) -> float:
        """With zeros, which every type spells alike. Return the least seconds that one took."""
        zeros = create_string_buffer(max(map(ggml.tensor_bytes, tensors)))
        return min(
            _seconds(ggml.write_tensor, tensor, zeros, 0, ggml.tensor_bytes(tensor)) for tensor in tensors
        )

    def products(self, weights: list[int], width: int, tokens: int) -> float:
        def build(context: int) -> list[int]:
            inputs = ggml.new_matrix(context, ggml.type_named("f32"), width, tokens)
            return [ggml.mul_mat(context, matrix, inputs) for matrix in weights]

        return self.time(build)

    def attention(self, query: int, cache: int, mask: int) -> float:
        return self.time(lambda context: [ggml.attend(context, query, cache, cache, mask, 1, 0, 0)])

    def time(self, build: Callable[[int], list[int]]) -> float:
        """The median seconds for a graph, as a reply's many steps are not all lucky. 0 if it cannot run."""
        with ExitStack() as cleanup:
            context = _new_context(cleanup)
            results, graph = build(context), ggml.new_graph(context)
            if not ggml.supports_operation(self._backend, results[0]):
                return 0.0
            for result in results:
                ggml.extend_graph(graph, result)
            cleanup.callback(ggml.free_buffer, buffer := _made(ggml.allocate_tensors(context, self._backend)))
            ggml.clear_buffer(buffer, 0)
            times: list[float] = []
            while len(times) < _LEAST_RUNS or sum(times[1:]) < _SECONDS:
                times.append(_seconds(ggml.compute, self._backend, graph))
            return statistics.median(times)


def _new_context(cleanup: ExitStack) -> int:
    room = _MOST_TENSORS * ggml.tensor_overhead() + ggml.graph_overhead()
    cleanup.callback(ggml.free, context := ggml.init(ggml.InitParameters(room, None, True)))
    return context


def _made(pointer: int | None) -> int:
    if pointer is None:
        raise OutOfMemoryError("The device has no room to be timed.")
    return pointer


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started
