"""Predictions, from given rates: nothing here is timed."""

import json

import pytest
from msgspec import structs

from moorage.core.serving.pace import Pace
from moorage.plugins.llama.engine import LlamaEngine
from moorage.plugins.llama.speed import prediction
from moorage.plugins.llama.speed.rates import DeviceRates, WeightRates
from moorage.plugins.planner.display import show_plan
from moorage.sdk import CPU, Alternative, Backend, Placement, Usage
from moorage.sdk.gguf import read_header
from moorage.sdk.testing import run_cli
from tests.engine.loading import cpu_binding, layout_of, model_of

BACKEND = Backend(name="cpu", engine="llama", kind="cpu", devices=(CPU,))
Q8_0, Q4_K = 8, 12
PLACEMENT = Placement(layers=65, gpu_layers=52, context=8192, devices=(), tokens_per_second=6.04)


@pytest.fixture
def timed(monkeypatch):
    """The types and widths that were timed. Q4_K is twice as quick as any other."""
    types = []

    def time_weights(device, type_id, width, repacks, threads):
        types.append((type_id, width))
        return WeightRates(*[0.5e-10 if type_id == Q4_K else 1e-10] * 3)

    monkeypatch.setattr(prediction, "time_weights", time_weights)
    monkeypatch.setattr(prediction, "time_device", lambda device, head, threads: DeviceRates(0, 0, 0))
    return types


def predict(path, home, *, may_time=True):
    model = model_of(path)
    return LlamaEngine(BACKEND, str(home)).predict(model, layout_of(model), cpu_binding(), may_time=may_time)


def test_a_token_reads_every_weight_and_a_prompt_skips_the_output_layer(chat_model, tmp_path, timed):
    speed = predict(chat_model, tmp_path)
    assert speed.tokens_per_second == pytest.approx(1e10 / 134.5e6, rel=0.01)
    assert speed.prompt_tokens_per_second == pytest.approx(1e10 / (134.5e6 - 49152 * 576), rel=0.01)
    assert not speed.advice, "its rows are too short for Q4_K"


def test_a_load_times_nothing_but_uses_what_a_plan_has_timed(chat_model, tmp_path, timed):
    assert predict(chat_model, tmp_path, may_time=False) is None
    assert predict(chat_model, tmp_path) == predict(chat_model, tmp_path, may_time=False)
    assert timed == [(Q8_0, 576)]


def test_a_much_quicker_quantisation_is_named(granite, tmp_path, timed):
    assert read_header(granite).number("granite.embedding_length") % 256 == 0
    assert "In place of Q8_0, Q4_K weights would read prompts 2.0 times as fast" in (
        predict(granite, tmp_path).advice
    )


def test_plan_times_the_real_processor(chat_model, tmp_path):
    plan = json.loads(
        run_cli("plan", str(chat_model), "--json", home=tmp_path, config="[defaults]\nthreads=1").stdout
    )
    assert plan["tokens_per_second"] > 0 and plan["prompt_tokens_per_second"] > 0


def test_a_plan_says_what_its_layers_on_the_cpu_cost(capsys):
    offer = Alternative(change={"context": 4096}, gpu_layers=65, tokens_per_second=30.3)
    placement = structs.replace(PLACEMENT, prompt_tokens_per_second=1234, alternatives=(offer,))
    show_plan("big", placement, True, ())
    shown = capsys.readouterr().out
    assert "about 6 tokens/s instead of 30; prompts are read at about 1,200." in shown
    assert "context = 4096 puts 65 of 65 layers on GPUs, for about 30 tokens/s" in shown


@pytest.mark.parametrize(
    ("rates", "prompt", "slow"),
    [([1, 1, 1], 10, True), ([1, 1], 10, False), ([1, 1, 1, 5], 10, False), ([1, 1, 1], 5000, False)],
)
def test_only_a_model_that_stays_far_below_its_prediction_earns_a_problem(rates, prompt, slow):
    pace = Pace(6)
    for rate in rates:
        pace.add(Usage(prompt_tokens=prompt, completion_tokens=60, completion_seconds=60 / rate))
    problems = list(pace.problems("big", PLACEMENT))
    assert [problem.code for problem in problems] == ["model_slow"] * slow
    assert all("power limit" in problem.remedy and "`threads`" in problem.remedy for problem in problems)
