"""The cost model: what is made of given timings, and how they are remembered."""

import time

import numpy as np
import pytest

from moorage.plugins.llama.generation import StepCosts, costs
from moorage.plugins.llama.generation.decoder import LlamaDecoder
from moorage.plugins.llama.speed.timings import Timings
from moorage.sdk import Backend
from moorage.sdk.batcher import Span
from tests.batcher.paper import PaperDecoder, PaperDriver, copycat, reciting, words
from tests.batcher.tiny import write_tiny
from tests.engine.loading import load

BACKEND = Backend(name="cpu", engine="llama", kind="cpu")


class Processor(PaperDecoder):
    """Keeps a clock of its own. Its tiled kernel takes four tokens at once, and a new size costs 2 ms."""

    has_plain_kernel, uses_plain, now, last = True, None, 0.0, 0

    def __init__(self, unit):
        super().__init__()
        self.unit = unit

    def decode(self, spans):
        size = len(spans[0].tokens)
        plain = size == 1 or (self.uses_plain and self.uses_plain(size))
        self.now += self.unit * (size if plain else 3 * -(-size // 4)) + 0.002 * (size != self.last)
        self.last = size
        return super().decode(spans)


def timed(unit, monkeypatch, *, kernels=True):
    processor = Processor(unit)
    monkeypatch.setattr(costs.time, "perf_counter", lambda: processor.now)
    return costs.measure_costs(processor, None, kernels=kernels), processor.now


def test_each_size_gets_its_quicker_kernel_and_a_change_of_size_its_cost(monkeypatch):
    measured, _ = timed(0.005, monkeypatch)
    assert measured.plain == {2, 5}
    assert measured.curve()[:5] == pytest.approx([1, 2, 3, 3, 5])
    assert measured.curve()[31] == pytest.approx(24)
    assert measured.reshape == pytest.approx(0.002)
    assert not timed(0.005, monkeypatch, kernels=False)[0].plain


def test_other_kernels_costs_lie_on_straight_lines_between_the_timings():
    curve = StepCosts(seconds={1: 10, 2: 10, 5: 16, 8: 25, 16: 33}).curve()
    assert curve[:10] == pytest.approx([1, 1, 1.2, 1.4, 1.6, 1.9, 2.2, 2.5, 2.6, 2.7])
    assert curve[19] == pytest.approx(3.7)


def test_a_slow_start_leaves_no_mark_on_the_curve(monkeypatch):
    processor, decode = Processor(0.005), Processor.decode

    def slow_at_first(self, spans):
        self.now += 0.004 * (len(self.steps) < 4)
        return decode(self, spans)

    monkeypatch.setattr(Processor, "decode", slow_at_first)
    monkeypatch.setattr(costs.time, "perf_counter", lambda: processor.now)
    assert costs.measure_costs(processor, None, kernels=False).curve()[3] == pytest.approx(3)


def test_a_slow_model_is_timed_at_two_sizes_only(monkeypatch):
    measured, seconds = timed(1.0, monkeypatch)
    assert (set(measured.seconds), round(seconds)) == ({1, 4}, 9)
    assert measured.curve()[:4] == pytest.approx([1, 5 / 3, 7 / 3, 3], rel=0.01)


@pytest.mark.parametrize(("reshape", "most_sizes"), [(0.0, 12), (3.0, 3)])
def test_draft_lengths_follow_the_measured_curve(reshape, most_sizes):
    passage = words(1, 300)
    curve = tuple(1.0 if size == 1 else 1 + size / 4 + 3 * (size % 4 > 0) for size in range(1, 49))
    decoder = PaperDecoder(reciting(passage, passage), batch=512, measured_costs=curve, reshape_cost=reshape)
    PaperDriver(decoder).run(passage, 250)
    sizes = {step[0] for step in decoder.steps[1:-4] if step[0] > 1}
    assert sizes and all(size % 4 == 0 for size in sizes) and len(sizes) <= most_sizes


def test_the_engine_changes_kernels_and_leaves_the_next_decoder_the_tiled_one(tmp_path):
    loaded = load(write_tiny(tmp_path / "model.gguf", "full"), flash_attention=False, kernels="engine")
    results = []
    for plain in (False, True, False):
        decoder = LlamaDecoder(loaded.session)
        decoder.clear(0)
        decoder.uses_plain = lambda size, plain=plain: plain
        results.append(decoder.decode([Span(0, [5, 6, 7, 8], 4)]).copy())
    assert [np.array_equal(results[0], result) for result in results] == [True, False, True]
    loaded.close()


def test_a_timing_is_remembered_by_its_key_and_a_damaged_one_is_made_again(tmp_path):
    def get(causes, seconds):
        timings = Timings(BACKEND, str(tmp_path))
        return timings.get(causes, StepCosts, lambda: StepCosts(seconds={1: seconds}), 0).seconds[1]

    assert [get("a", 1.0), get("a", 2.0), get("b", 3.0)] == [1.0, 1.0, 3.0]
    for path in (tmp_path / "cache" / "timings").iterdir():
        path.write_text("{")
    assert get("a", 4.0) == 4.0


@pytest.mark.parametrize(("threads", "kept"), [(0, True), (1000, False)])
def test_a_timing_that_did_not_get_its_cores_soon_expires(tmp_path, monkeypatch, threads, kept):
    Timings(BACKEND, str(tmp_path)).get("a", int, lambda: time.sleep(0.01) or 1, threads)
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert (Timings(BACKEND, str(tmp_path)).recall("a", int) == 1) == kept


class Deepening(PaperDecoder):
    """Its curve says that a token is nearly free, but attention adds to that. Its speed drifts."""

    def __init__(self, attention):
        super().__init__(copycat, token_cost=0.02, context=4096)
        self.attention, self.now, self.work = attention, 0.0, 0.0

    def decode(self, spans):
        work = 1 + (0.02 + self.attention * len(self.cells[0])) * (len(spans[0].tokens) - 1)
        self.now += work * (1 + len(self.steps) // 40 % 2)
        self.work += work * (spans[0].outputs > 0)
        return super().decode(spans)


@pytest.mark.parametrize(("attention", "most"), [(0.0, 1.03), (0.0003, 0.9)])
def test_live_timings_correct_the_curve_for_a_deep_context(attention, most):
    corrected, untimed = Deepening(attention), Deepening(attention)
    for decoder, clock in ((corrected, lambda: corrected.now), (untimed, lambda: 0.0)):
        driver = PaperDriver(decoder, clock=clock)
        assert driver.is_right(driver.run(words(1, 1025), 900))
    assert corrected.work < most * untimed.work
