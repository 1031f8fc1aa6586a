"""The cost model: what a step takes by its size, timed on the loaded model.

It is timed before the first request and then stays as it is, so a seeded reply is always batched, and so
rounded, the same way.
"""

import time
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from moorage.plugins.llama.generation.decoder import LlamaDecoder
from moorage.sdk.batcher import Span

_SIZES = (1, 4, 2, 8, 3, 5, 16)
"""The batch sizes to time, most informative first. All but the first two are skipped if time runs out."""
_BUDGET_SECONDS = 3.0
_TILE = 4
"""The engine's CPU kernels take tokens four at a time, so a step's cost repeats from one four to the next."""
_LONGEST = 48
_PLAIN_LEAD = 0.92
"""The plain kernel also loses attention's fast paths, so it must take less than this share of the time."""
_WARM = 0.25
"""A step of this many seconds is timed only once, because a cold graph adds little to it."""


class StepCosts(Struct, frozen=True, kw_only=True):
    seconds: dict[int, float]
    """The time of a step with logits for each token, by batch size, on the quicker kernel."""
    plain: frozenset[int] = frozenset()
    """The batch sizes for which the CPU's plain kernel is the quicker."""
    tiled: bool = False
    """Whether the engine's CPU kernels do the work."""
    reshape: float = 0.0
    """The extra seconds for a step whose size differs from that of the step before."""
    draft: float = 0.0
    """The seconds that the draft model, or the MTP head, takes for a token."""

    def curve(self) -> tuple[float, ...]:
        """For `Traits.measured_costs`."""
        times = [0.0]
        for size in range(1, _LONGEST + 1):
            times.append(self.seconds.get(size) or self._between(size, times))
        return tuple(seconds / times[1] for seconds in times[1:])

    def uses_plain(self, size: int) -> bool:
        return size in self.plain or (5 < size < 8 and {5, 8} <= self.plain)

    def _between(self, size: int, times: list[float]) -> float:
        known = self.seconds
        tile = _TILE if self.tiled else 1
        whole = sorted({1, *(n for n in known if n % tile == 0)})
        high = next((n for n in whole if n > size), whole[-1])
        low = whole[max(whole.index(high) - 1, 0)]
        slope = max(known[high] - known[low], 0) / max(high - low, 1)
        return times[size - 1] + slope if size <= tile + 1 else times[size - tile] + tile * slope


def measure_costs(
    decoder: LlamaDecoder, draft_step: Callable[[], None] | None, *, kernels: bool
) -> StepCosts:
    """Use the decoder's first sequence, which must be empty. `kernels` has both of the CPU's timed."""
    traits, seconds, plain, reshapes = decoder.traits, dict[int, float](), set(), []
    step(decoder, 1)  # This step pages the weights in.
    deadline = time.perf_counter() + _BUDGET_SECONDS
    for size in _SIZES:
        if size > min(traits.outputs, traits.batch) or (len(seconds) > 1 and time.perf_counter() > deadline):
            continue
        times = _times(partial(step, decoder, size))
        seconds[size] = min(times)
        if size > 1 and len(times) > 1:
            reshapes.append(times[0] - min(times))
        if kernels and 1 < size <= 2 * _TILE and decoder.has_plain_kernel:
            decoder.uses_plain = lambda _: True
            if (other := min(_times(partial(step, decoder, size), 2))) < _PLAIN_LEAD * seconds[size]:
                seconds[size] = other
                plain.add(size)
            decoder.uses_plain = None
    # A machine's speed drifts, and is often lowest just after a load. Another round spreads that over all.
    for size in seconds.keys() - plain:
        if time.perf_counter() < deadline:
            seconds[size] = min(seconds[size], *_times(partial(step, decoder, size), 2))
    return StepCosts(
        seconds=seconds,
        tiled=decoder.has_plain_kernel,
        plain=frozenset(plain),
        reshape=min(reshapes, default=0.0),  # A disturbance only ever adds time.
        draft=_draft_seconds(decoder, draft_step) if draft_step else 0.0,
    )


def _draft_seconds(decoder: LlamaDecoder, draft_step: Callable[[], None]) -> float:
    """Each follows a step of the target, which pushes a small draft model out of the processor's cache."""
    draft_step()
    times, deadline = list[float](), time.perf_counter() + _WARM
    while len(times) < 3 and not (times and time.perf_counter() > deadline):
        step(decoder, 1)
        times += _times(draft_step, 1)
    return min(times)


def step(decoder: LlamaDecoder, size: int) -> None:
    """Decode one batch. Its tokens differ, so that they are routed to different experts."""
    vocabulary = decoder.traits.vocabulary
    decoder.decode([Span(0, [(index + 1) * 7919 % vocabulary for index in range(size)], size)])
    decoder.clear(0)


def _times(action: Callable[[], None], most: int = 3) -> list[float]:
    """Time a few runs. The first builds the graph, and on CUDA the second records it."""
    times: list[float] = []
    while len(times) < most and sum(times) < _WARM:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return times
