"""Times small graphs on one device."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_int, c_void_p

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.bindings.repacking import buffer_type_for
from moorage.sdk import OutOfMemoryError

MOST_TENSORS = 1024

_LEAST_RUNS = 3


class Bench(ExitStack):
    """One started device, with the tensors that are made on it. It is a context manager."""

    def __init__(
        self, device: int, threads: int, seconds: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """Each graph is run for about `seconds`, and three times at least."""
        super().__init__()
        self._device, self._seconds, self._clock = device, seconds, clock
        self._backend = _made(ggml.device_start(device, None))
        self.callback(ggml.stop, self._backend)
        self._registry = ggml.device_registry(device)
        if setter := ggml.registry_function(
            self._registry, "ggml_backend_set_n_threads", None, c_void_p, c_int
        ):
            setter(self._backend, threads)
        self._context = _new_context(self)

    def matrix(self, kind: int, width: int, rows: int) -> int:
        return ggml.new_matrix(self._context, kind, width, rows)

    def cube(self, kind: int, *shape: int) -> int:
        return ggml.new_cube(self._context, kind, *shape)

    def buffer_type_for(self, kind: int, width: int, *, repacks: bool) -> int:
        return (
            buffer_type_for(self._device, kind, width) if repacks else ggml.device_buffer_type(self._device)
        )

    def allocate(self, buffer_type: int) -> None:
        self.callback(ggml.free_buffer, _made(ggml.allocate_tensors_as(self._context, buffer_type)))

    def fill(self, tensors: list[int]) -> float:
        """Fill the tensors with bytes that are finite in every type. Return the quickest upload's seconds."""
        data = b"\x3c" * max(map(ggml.tensor_bytes, tensors))
        return min(
            self._timed(ggml.write_tensor, tensor, data, 0, ggml.tensor_bytes(tensor)) for tensor in tensors
        )

    def products(self, weights: list[int], width: int, tokens: int) -> float:
        def build(context: int) -> list[int]:
            inputs = ggml.new_matrix(context, ggml.type_named("f32"), width, tokens)
            return [ggml.mul_mat(context, matrix, inputs) for matrix in weights]

        return self.time(build)

    def attention(self, query: int, layers: Sequence[tuple[int, int]], mask: int) -> float:
        """Each layer is its keys and its values, laid out as in a cache: by cell, then by head."""

        def attend(context: int, layer: tuple[int, int]) -> int:
            return ggml.attend(
                context, query, *(ggml.permute(context, each, 0, 2, 1, 3) for each in layer), mask, 1, 0, 0
            )

        return self.time(lambda context: [attend(context, layer) for layer in layers])

    def time(self, build: Callable[[int], list[int]]) -> float:
        """The median seconds for a graph, which is what a long reply sees; or 0 if it cannot run."""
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
            while len(times) < _LEAST_RUNS or sum(times[1:]) < self._seconds:
                times.append(self._timed(ggml.compute, self._backend, graph))
            return statistics.median(times)

    def _timed(self, function: Callable[..., object], *arguments: object) -> float:
        started = self._clock()
        function(*arguments)
        return self._clock() - started


def _new_context(cleanup: ExitStack) -> int:
    room = MOST_TENSORS * ggml.tensor_overhead() + ggml.graph_overhead()
    cleanup.callback(ggml.free, context := ggml.init(ggml.InitParameters(room, None, True)))
    return context


def _made(pointer: int | None) -> int:
    if pointer is None:
        raise OutOfMemoryError("The device has no room to be timed.")
    return pointer
