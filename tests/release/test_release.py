"""What the last release's manual showed, and what releases wrote, held against today's code."""

import json
import pkgutil
import shutil
from pathlib import Path
from typing import get_origin

import pytest

from moorage.sdk.backends import read_folder
from moorage.sdk.download._partial import Partial
from moorage.sdk.testing import run_cli
from moorage.sdk.testing.rig import Card
from tests.release import surface

RELEASE = Path(__file__).with_name("0.1.0")
PINNED = json.loads(Path(__file__).with_name("surface.json").read_text())


def takes_the_same_calls(old, new):
    """Whether every call that suited the `old` parameters suits the `new` ones."""
    was, now = ([p.rstrip("=") for p in each if not p.startswith("*")] for each in (old, new))
    names = {p.strip("*=") for p in new}
    required = {p.strip("*") for p in new if not p.endswith("=") and "..." not in p}
    return (
        now[: len(was)] == was
        and {p.strip("*=") for p in old} <= names
        and required <= {p.strip("*") for p in old if not p.endswith("=")}
    )


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        (["a", "b=", "c=", "*k=", "*more="], True),
        (["a", "b=", "k="], True),
        (["b=", "a", "*k="], False),
        (["a", "b", "*k="], False),
        (["a", "*b=", "*k="], False),
        (["a", "b="], False),
        (["a", "b=", "*k=", "*more"], False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, verdict):
    assert takes_the_same_calls(["a", "b=", "*k="], new) is verdict


def test_every_name_of_the_sdk_takes_the_calls_that_it_took():
    def breach(name, old):
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return "is gone"
        new = surface.describe(value)
        if old is None or (set(old) <= set(new) if get_origin(value) else takes_the_same_calls(old, new)):
            return None
        return f"was {old}, and is {new}"

    assert {name: fault for name, old in PINNED["sdk"].items() if (fault := breach(name, old))} == {}


def test_every_hook_is_given_the_arguments_that_it_was():
    hooks = surface.hooks()
    assert [name for name, old in PINNED["hooks"].items() if not set(old) <= set(hooks[name])] == []


def test_every_route_is_open_to_those_that_it_was(tmp_path):
    assert PINNED["routes"].items() - surface.routes(tmp_path).items() == set()


def test_every_command_has_its_flags(monkeypatch):
    monkeypatch.setattr("moorage.core.cli.main.set_log_level", lambda _: None)
    missing = {name: set(old) - set(surface.flags(name)) for name, old in PINNED["commands"].items()}
    assert {name: flags for name, flags in missing.items() if flags} == {}


def test_every_config_key_has_its_default(tmp_path):
    keys = surface.config_keys(tmp_path)
    assert {key: keys.get(key, "gone") for key in PINNED["config_keys"]} == PINNED["config_keys"]


@pytest.fixture
def home(tmp_path):
    """As the release wrote it, but for the path of the one file that it uses in place."""
    home = shutil.copytree(RELEASE / "home", tmp_path / "home")
    manifest = home / "models/manifests/registry.ollama.ai/library/in-place/latest"
    manifest.write_text(manifest.read_text().replace("$FOLDER", str(RELEASE)))
    return home


def test_its_stored_models_open_whole(home):
    listed = json.loads(run_cli("list", "--json", home=home).stdout)
    assert {model["name"]: model["problems"] for model in listed["models"]} == {
        "pirate:latest": [],
        "crew/parrot:v2": [],
        "in-place:latest": [],
    }
    modelfile = run_cli("show", "crew/parrot:v2", "--modelfile", home=home).stdout
    for part in ("Say arr, Zoë.", "{{ .Prompt }}!", "temperature 0.25", "Ahoy", "Free to all"):
        assert part in modelfile


def test_its_unfinished_download_goes_on_from_where_it_stopped(home):
    (note,) = home.glob("models/partial/*.json")
    assert Partial(note.with_suffix(""), 1000).completed == 11


def test_its_backend_record_is_read(tmp_path):
    shutil.copy(RELEASE / "backend.json", tmp_path)
    backend = read_folder(tmp_path, "cuda")
    assert (backend.kind, backend.details["architectures"]) == ("cuda", "8.6")


def test_its_verdicts_say_when_a_simulated_card_last_worked(home, rig):
    rig.plug(Card())
    report = run_cli("doctor", home=home, config=rig.config, env=rig.environment).stdout
    assert "It validated before, on" in " ".join(report.split())
