"""`moorage selftest`, on the CPU and on simulated cards."""

import json

import pytest

from moorage.sdk import GIB, MIB
from moorage.sdk.testing import run_cli
from moorage.sdk.testing.rig import Card

CARD = Card(total=8 * GIB, context=300 * MIB)


def selftest(rig, home, *cards):
    """The outcomes, by the check's name, on all but the CPU."""
    rig.plug(*cards)
    rig.add_backend()
    done = run_cli("selftest", "--json", home=home, config=rig.config, env=rig.environment)
    results = [each for each in json.loads(done.stdout)["results"] if not each["subject"].startswith("cpu")]
    faults = {each["check"] for each in results if each["outcome"] == "FAULT"}
    assert done.returncode == bool(faults)
    return {each["check"] for each in results if each["outcome"] == "ok"}, faults


@pytest.mark.slow
def test_it_passes_on_the_cpu(tmp_path):
    done = run_cli("selftest", home=tmp_path, env={"CUDA_VISIBLE_DEVICES": "-1"})
    assert done.returncode == 0, done.stdout
    assert done.stdout.endswith("5 checks passed; no faults.\n")
    assert "CPU kernels: Moorage's (" in done.stdout


def test_it_passes_on_a_sound_card(rig, tmp_path):
    everything = {"logits", "q8_0 cache", "resize", "memory", "unload", "eviction"}
    assert selftest(rig, tmp_path, CARD) == (everything, set())


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "outcome"), [(None, 0), ("wrong", 1)])
def test_a_split_fails_only_where_copies_between_cards_are_wrong(rig, tmp_path, fault, outcome):
    if fault:
        rig.fail("copy", fault)
    passed_and_failed = selftest(rig, tmp_path, CARD, CARD)
    assert "split" in passed_and_failed[outcome]
    assert passed_and_failed[1] <= {"split"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "how", "failing"),
    [
        ("kernel", "wrong", {"validation"}),
        ("attention", "wrong", {"logits", "q8_0 cache", "resize"}),
        ("cache", "wrong", {"q8_0 cache"}),
        ("cache", "crash", {"q8_0 cache"}),
        ("realloc", 2, {"resize"}),
        ("release", 1, {"unload", "eviction"}),
    ],
)
def test_each_fault_fails_its_own_checks(rig, tmp_path, stage, how, failing):
    rig.fail(stage, how)
    assert selftest(rig, tmp_path, CARD)[1] == failing


@pytest.mark.slow
def test_a_wrong_answer_is_a_fault_even_on_a_gpu_that_would_not_be_used(rig, tmp_path):
    rig.fail("kernel", "wrong", card=1)
    passed, faults = selftest(rig, tmp_path, CARD, Card(total=8 * GIB, integrated=True))
    assert ("logits" in passed, faults) == (True, {"validation"})


@pytest.mark.slow
def test_memory_that_the_reserve_would_not_cover_is_a_fault(rig, tmp_path):
    assert "memory" in selftest(rig, tmp_path, Card(total=8 * GIB, scratch=2 * GIB))[1]
