"""The example deployments, with weightless models on the simulated cards that their comments describe."""

import json
import re
from pathlib import Path

import pytest

from moorage.sdk import GIB
from moorage.sdk.testing import run_cli
from moorage.sdk.testing.rig import Card
from tests.core.test_operating import issue

DEPLOYMENTS = Path(__file__).parents[2] / "examples/deployments"
STAND_INS = {"qwen3:32b": "qwen3-32b", "llama3.1:8b": "llama-8b", "llama3.3:70b": "llama-70b"}
LARGE = Card(total=24 * GIB, free=int(23.6 * GIB))


@pytest.fixture
def deployment(rig, hollow, large_host, tmp_path):
    issue(tmp_path)
    (tmp_path / "keys.txt").write_text("a-long-random-string ann")

    def deployment(name, *cards):
        rig.plug(*cards, weightless=True)
        rig.add_backend()
        text = (DEPLOYMENTS / f"{name}.toml").read_text().replace("#preload", "preload")
        text = re.sub(r'source = "(.*)"', lambda found: f"source = {hollow[STAND_INS[found[1]]]}", text)
        return text + rig.config + large_host

    return deployment


def cards_of(plan):
    return [use["id"] for use in plan["devices"] if use["id"] != "cpu"]


def test_the_teams_preloaded_models_fit_together_on_two_cards(deployment, rig, tmp_path):
    config = deployment("team", LARGE, LARGE)
    checked = run_cli("config", "check", "--json", home=tmp_path, config=config, env=rig.environment)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    preloads = json.loads(checked.stdout)["preloads"]
    assert {name: cards_of(plan) for name, plan in preloads.items()} == {
        "coder": ["cuda:0"],
        "chat": ["cuda:1"],
    }


def test_on_one_card_the_check_names_the_model_that_is_crowded_out(deployment, rig, tmp_path):
    checked = run_cli("config", "check", home=tmp_path, config=deployment("team", LARGE), env=rig.environment)
    assert checked.returncode == 1
    assert "preload coder: 65 of 65 layers on GPUs" in checked.stdout
    assert 'Model "chat" does not fit beside "coder".' in checked.stdout


@pytest.mark.slow
def test_a_check_beside_a_running_server_does_not_count_its_models_twice(rig, serve, chat_model):
    rig.plug(Card(free=int(1.25 * GIB)))
    rig.add_backend()
    model = f"source = {json.dumps(str(chat_model))}, context = 1024, batch = 64, threads = 1"
    config = f"models.smol = {{ {model}, placement = 'gpu', preload = true }}\n{rig.config}"
    server = serve(config, rig.environment)
    server.wait_for("model_loaded")
    assert rig.ledger()[0].bytes > 0.125 * GIB  # more than half of what the reserve leaves
    checked = server.cli("config", "check")
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.slow
def test_the_workstations_models_go_where_its_comments_say(deployment, rig, serve):
    older = Card(total=8 * GIB, free=int(7.8 * GIB), bandwidth=448 * 10**9)
    server = serve(deployment("workstation", LARGE, older), rig.environment)
    expected = {"coder": ["cuda:0"], "helper": ["cuda:1"], "thinker": ["cuda:1", "cuda:0"]}
    plans = {name: server.http.post("/moorage/plan", json={"model": name}).json() for name in expected}
    assert {name: cards_of(plan) for name, plan in plans.items() if plan["fits"]} == expected
