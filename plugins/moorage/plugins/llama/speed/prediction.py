"""A layout's speed: the work that its tensors make on each device, at that device's measured rates."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.loading.cpu_kernels import CpuKernels, attention_over, matrices_in
from moorage.plugins.llama.loading.memory_usage import MemoryUsage
from moorage.plugins.llama.loading.weights import EXPERT_TENSORS, Weights
from moorage.plugins.llama.speed.rates import (
    PROMPT_TOKENS,
    DeviceRates,
    WeightRates,
    time_device,
    time_weights,
)
from moorage.plugins.llama.speed.timings import Timings
from moorage.sdk import CPU, Binding, EngineDevice, Kernel, Layout, ModelSettings, Prediction
from moorage.sdk.gguf import TENSOR_TYPES

_T = TypeVar("_T")

_LEAST_WEIGHTS = 20_000_000
"""A smaller model's time goes to everything but its weights."""
_MINOR_SHARE = 0.03
"""A type with less than this share of the weights is not timed, but taken to be like the main one."""
_NODES_A_LAYER = 20
_SHORT_CONTEXT = 128
_NARROWEST, _WIDEST = 512, 2048
"""The widths of the timed matrices. Wider ones are no quicker, so all large models share their timings."""
_Q4_K = ggml.type_named("q4_K")
_MUCH_QUICKER = 1.5


class _Work(NamedTuple):
    """A matrix of weights."""

    device: str
    type_id: int
    weights: int
    share: float
    """The share of the weights that one token uses: less than 1 for experts."""
    is_output: bool


class _NotTimedError(Exception):
    pass


class Predictor:
    """With `may_time`, a rate that is not remembered is timed, which takes a little memory for a moment."""

    def __init__(
        self,
        timings: Timings,
        cpu_kernels: CpuKernels,
        settings: ModelSettings,
        layout: Layout,
        binding: Binding,
        find: Callable[[EngineDevice], int],
        *,
        may_time: bool,
    ) -> None:
        self._timings, self._layout, self._binding = timings, layout, binding
        self._cpu_kernels, self._settings = cpu_kernels, settings
        self._find, self._may_time = find, may_time

    def predict(self, weights: Weights) -> Prediction | None:
        usage = MemoryUsage(self._binding)
        work = list(_work_of(weights, usage))
        # The network would set the speed.
        remote = any(device.kind == "remote" for device in self._binding.values())
        if remote or sum(matrix.weights for matrix in work) < _LEAST_WEIGHTS:
            return None
        by_type = Counter[int]()
        for matrix in work:
            by_type[matrix.type_id] += matrix.weights
        [(main, _)] = by_type.most_common(1)
        kinds = {
            kind: kind if size > _MINOR_SHARE * by_type.total() else main for kind, size in by_type.items()
        }
        layers = [usage.id_of_name(name) for name in weights.layer_devices[:-1]]
        query = int(weights.hparam("embedding_length") or 0)
        head = 64 if query <= 64 * int(weights.hparam("attention.head_count") or 1) else 128
        try:
            speed = self._speed(work, kinds, layers, query, head)
            if not self._may_time or main == _Q4_K or query % 256:
                return speed
            return _with_advice(speed, self._speed(work, kinds | {main: _Q4_K}, layers, query, head), main)
        except _NotTimedError:
            return None

    def _speed(
        self, work: list[_Work], kinds: dict[int, int], layers: list[str], query: int, head: int
    ) -> Prediction:
        """The speed of one reply at `_SHORT_CONTEXT` tokens, and of a prompt of `PROMPT_TOKENS`."""
        decode = prefill = 0.0
        # For a prompt, a GPU fetches the weights that are in RAM and computes with them itself.
        prefill_device = next((share.device for share in self._layout.gpus), CPU)
        for matrix in work:
            timed = _timed_as(kinds[matrix.type_id], query)
            rates = self._weight_rates(matrix.device, *timed)
            decode += (one := matrix.weights * matrix.share * rates.decode)
            if matrix.is_output:
                prefill += one / PROMPT_TOKENS
                continue
            if matrix.device == CPU != prefill_device:
                rates = self._weight_rates(prefill_device, *timed)
                prefill += matrix.weights * rates.upload / PROMPT_TOKENS
            prefill += matrix.weights * matrix.share * rates.prefill
        for device in layers:
            own = self._device_rates(device, head)
            decode += _NODES_A_LAYER * own.operation + query * _SHORT_CONTEXT * own.decode_attention
            attending = self._device_rates(prefill_device if device == CPU else device, head)
            prefill += query * PROMPT_TOKENS / 2 * attending.prefill_attention
        if not (decode and prefill):
            raise _NotTimedError
        return Prediction(
            tokens_per_second=_rounded(1 / decode), prompt_tokens_per_second=_rounded(1 / prefill)
        )

    def _weight_rates(self, device_id: str, type_id: int, width: int) -> WeightRates:
        kernels = self._kernels(device_id, TENSOR_TYPES[type_id].name)
        repacks = all(kernel.by == "engine" for kernel in kernels)
        return self._rates(WeightRates, time_weights, device_id, kernels, type_id, width, repacks)

    def _device_rates(self, device_id: str, head: int) -> DeviceRates:
        return self._rates(
            DeviceRates, time_device, device_id, self._kernels(device_id, attention_over("f16")), head
        )

    def _kernels(self, device_id: str, work: str) -> tuple[Kernel, ...]:
        return self._cpu_kernels.choose([work], self._settings) if device_id == CPU else ()

    def _rates(
        self,
        kind: type[_T],
        timer: Callable[..., _T],
        device_id: str,
        kernels: tuple[Kernel, ...],
        *arguments: int,
    ) -> _T:
        device = self._binding[device_id]
        threads = self._layout.threads if device_id == CPU else 0
        key = kind.__name__, device.name, device.pci, threads, kernels, arguments
        if self._may_time:
            self._cpu_kernels.activate(kernels)
            measure = partial(timer, self._find(device), *arguments, threads or 1)
            return self._timings.get(key, kind, measure, threads)
        if (known := self._timings.recall(key, kind)) is None:
            raise _NotTimedError
        return known


def _work_of(weights: Weights, usage: MemoryUsage) -> Iterator[_Work]:
    tensors = {tensor.name: tensor for tensor in matrices_in(weights.files)}
    output = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    used = int(weights.hparam("expert_used_count") or 1) / max(int(weights.hparam("expert_count") or 1), 1)
    heads = tuple(name.partition("nextn.")[0] for name in tensors if ".nextn.eh_proj" in name)
    for name, tensor in tensors.items():
        if not name.startswith(heads):
            device = usage.device_of_tensor("output.weight" if name == output else name, weights)
            share = used if re.search(EXPERT_TENSORS, name) else 1.0
            yield _Work(device, tensor.type_id, math.prod(tensor.shape), share, name == output)


def _timed_as(type_id: int, width: int) -> tuple[int, int]:
    """The type and the width to time. A row is whole blocks, and the CPU repacks rows in groups."""
    step = max(TENSOR_TYPES[type_id].block_values, 64)
    return type_id, min(math.ceil(max(width, _NARROWEST) / step) * step, _WIDEST)


def _with_advice(speed: Prediction, as_q4: Prediction, main: int) -> Prediction:
    gains = {
        "read prompts": as_q4.prompt_tokens_per_second / speed.prompt_tokens_per_second,
        "generate": as_q4.tokens_per_second / speed.tokens_per_second,
    }
    ways = " and ".join(
        f"{way} {gain:.1f} times as fast" for way, gain in gains.items() if gain >= _MUCH_QUICKER
    )
    advice = (
        f"In place of {TENSOR_TYPES[main].name}, Q4_K weights would {ways} here, at some cost in quality."
    )
    return Prediction(speed.tokens_per_second, speed.prompt_tokens_per_second, advice if ways else "")


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
