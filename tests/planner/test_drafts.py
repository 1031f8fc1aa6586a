"""A plan names a model on this machine that would make a good draft. The devices' rates are given."""

import json

import pytest
from msgspec import structs

from moorage.core.placement.drafts import could_use_draft, draft_advice
from moorage.sdk import Layout, ModelSettings, Placement, Plan
from moorage.sdk.gguf import describe
from moorage.sdk.testing import LiveServer, hollow, install_plugin, random_model
from tests.library.samples import write_gguf

GIVEN_RATES = """
from moorage.sdk import hookimpl

@hookimpl
def moorage_load_backend():
    from moorage.plugins.llama.speed import prediction, rates

    prediction.time_weights = lambda *_: rates.WeightRates(decode=1e-11, prefill=1e-12, upload=0)
    prediction.time_device = lambda *_: rates.DeviceRates(0, 0, 0)
"""
SERVER = """
[server]
api_keys = ["everything", { key = "restricted", name = "intern", models = ["large", "medium"] }]
[defaults]
kernels = "engine"
"""


def write_model(path, blocks, vocabulary=1024):
    """It has a vocabulary, and no weights."""

    def describe_with_vocabulary(writer, blueprint):
        random_model._describe(writer, blueprint)
        random_model._add_vocabulary(writer, vocabulary)

    sizes = {"width": 2048, "feed_forward": 2048, "heads": 16, "kv_heads": 4, "context": 512}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hollow, "_describe", describe_with_vocabulary)
        blueprint = hollow.Blueprint(architecture="llama", blocks=blocks, vocabulary=vocabulary, **sizes)
        return json.dumps(str(hollow.write_hollow(path, blueprint)))


@pytest.fixture(scope="module")
def advice(tmp_path_factory):
    home, config = tmp_path_factory.mktemp("drafts"), SERVER
    for name, *shape in (("large", 24), ("medium", 12), ("small", 2), ("foreign", 1, 512)):
        config += f"[models.{name}]\nsource = {write_model(home / f'{name}.gguf', *shape)}\n"
    config += f'[models.drafted]\nsource = {json.dumps(str(home / "large.gguf"))}\ndraft = "small"\n'
    with LiveServer(config, home, install_plugin(home / "plugin", "rates", GIVEN_RATES)) as server:

        def ask(model, key="everything"):
            reply = server.http.post("/moorage/plan", json={"model": model}, headers={"x-api-key": key})
            assert reply.json()["tokens_per_second"]
            return reply.json()["advice"]

        yield ask


def test_a_plan_names_the_smallest_model_with_the_same_vocabulary(advice):
    said = advice("large")
    assert "With small as its draft model, a reply is predicted to be" in said
    assert "assuming that 65% and 85% of draft tokens are accepted" in said
    assert '`draft = "small"`' in said


def test_the_line_that_is_advised_works_and_ends_the_advice(advice):
    assert advice("drafted") == ""


def test_a_restricted_key_learns_of_no_model_that_it_may_not_use(advice):
    assert advice("large", "restricted") == ""


def plan_of(speed, *, gpu_layers=0, fits=True, mtp=False):
    rates = {"tokens_per_second": speed, "prompt_tokens_per_second": 10 * speed}
    placement = Placement(layers=9, gpu_layers=gpu_layers, context=512, devices=(), **rates)
    return Plan(layout=Layout(context=512, mtp=mtp), placement=placement, fits=fits)


def test_the_gain_is_that_of_the_best_length_of_draft():
    # A draft token costs 0.2 steps. Two give 2.07 tokens of prose in 1.4 steps; five, 4.15 of code in 2.
    assert "1.5 times as fast for prose and 2.1 times for code" in draft_advice(
        "s", plan_of(10), plan_of(100)
    )


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        pytest.param(plan_of(10), plan_of(20), id="too slow"),
        pytest.param(plan_of(10), plan_of(100, fits=False), id="no room"),
        pytest.param(plan_of(10, gpu_layers=9), plan_of(100, gpu_layers=4), id="no room on the card"),
    ],
)
def test_a_draft_that_would_not_pay_is_not_named(target, draft):
    assert draft_advice("s", target, draft) == ""


def model_with(path, *tokens):
    return describe("m", [write_gguf(path, keys={"tokenizer.ggml.tokens": list(tokens)})])


def test_a_model_with_a_head_or_without_speculation_needs_no_draft(tmp_path):
    model = model_with(tmp_path / "m.gguf", "a")
    assert could_use_draft(model, plan_of(10))
    assert not could_use_draft(model, plan_of(10, mtp=True))
    assert not could_use_draft(structs.replace(model, settings=ModelSettings(speculation=False)), plan_of(10))


def test_vocabularies_that_differ_only_in_padding_are_the_same(tmp_path):
    lists = ("a", "b"), ("a", "b", "[PAD2]", "[PAD3]"), ("a", "c")
    plain, padded, other = (model_with(tmp_path / f"{n}.gguf", *each) for n, each in enumerate(lists))
    assert plain.details.vocabulary == padded.details.vocabulary != other.details.vocabulary
