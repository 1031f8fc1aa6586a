"""The choice between the CPU's kernels, on given timings and on the real engine."""

from collections import Counter

import numpy as np
import pytest

from moorage.plugins.llama.generation.decoder import LlamaDecoder
from moorage.plugins.llama.generation.kernels import KernelChoice
from moorage.sdk.batcher import Span
from tests.batcher.tiny import write_tiny
from tests.engine.loading import load


class Processor:
    def __init__(self):
        self.plain = False
        self.choice = KernelChoice(lambda plain: setattr(self, "plain", plain))

    def run(self, tokens, steps, *, plain, tiled):
        """How many steps each kernel took, given their times."""
        taken = Counter()
        for _ in range(steps):
            self.choice.choose(tokens, tokens)
            self.choice.record(plain if self.plain else tiled)
            taken["plain" if self.plain else "tiled"] += 1
        return taken


def test_each_size_of_batch_settles_on_its_own_quicker_kernel():
    processor = Processor()
    assert processor.run(4, 400, plain=19, tiled=25)["tiled"] < 12
    assert processor.run(8, 400, plain=33, tiled=30)["plain"] < 12
    assert processor.run(4, 10, plain=19, tiled=25) == {"plain": 10}


def test_a_wrong_verdict_is_overturned_but_not_by_one_interruption():
    processor = Processor()
    processor.run(4, 641, plain=19, tiled=25)
    assert processor.run(4, 1, plain=19, tiled=18) == {"tiled": 1}
    assert processor.run(4, 60, plain=19, tiled=25) == {"plain": 60}
    processor.run(4, 400, plain=25, tiled=19)
    assert processor.run(4, 64, plain=25, tiled=19)["tiled"] == 63


@pytest.mark.parametrize("tokens", [1, 512])
def test_single_tokens_and_prompts_are_left_to_the_engine(tokens):
    processor = Processor()
    processor.run(4, 10, plain=1, tiled=2)
    assert processor.run(tokens, 10, plain=1, tiled=2) == {"tiled": 10}


@pytest.mark.parametrize(("repeatable", "roundings"), [(False, 2), (True, 1)])
def test_the_engine_does_change_kernels_but_never_for_a_reply_that_must_repeat(
    tmp_path, repeatable, roundings
):
    loaded = load(write_tiny(tmp_path / "model.gguf", "full"), flash_attention=False)
    decoder = LlamaDecoder(loaded.session, kernels=KernelChoice.of(loaded.session))
    results = []
    for _ in range(6):
        decoder.clear(0)
        results.append(decoder.decode([Span(0, [5, 6, 7, 8], 4, repeatable)]).copy())
    assert len(np.unique(results, axis=0)) == roundings
    loaded.close()
