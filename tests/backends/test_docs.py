"""The pages on backends and workers, held against the code."""

import re
from argparse import ArgumentParser
from pathlib import Path

import pytest

from moorage.plugins.llama.backends.install import COMMANDS
from moorage.plugins.llama.backends.rpc.settings import RpcSettings, WorkerSettings
from moorage.sdk.backends import BuildRecord

DOCS = Path(__file__).parents[2] / "docs"
BACKENDS, WORKERS = ((DOCS / name).read_text(encoding="utf-8") for name in ("gpus.md", "remote.md"))


def test_every_option_and_key_is_documented():
    parser = ArgumentParser(add_help=False, conflict_handler="resolve")
    for command in (command for command in COMMANDS if command.name in ("backend build", "backend install")):
        command.configure(parser)
    options = re.findall(r"--[a-z]+", parser.format_usage())
    assert [option for option in options if f"`{option} " not in BACKENDS] == []
    assert [key for key in BuildRecord.__struct_fields__ if f"`{key}`" not in BACKENDS] == []
    keys = {*RpcSettings.__struct_fields__, *WorkerSettings.__struct_fields__} - {"worker"}
    assert [key for key in keys if f"| `{key}` |" not in WORKERS] == []


@pytest.mark.slow
def test_the_example_of_simulated_gpus_passes(rig, serve):
    example = {}
    pages = "".join(p.read_text(encoding="utf-8") for p in (*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")))
    exec(re.search(r"```python\n([^`]*def test_a_card_that_computes_wrongly[^`]*)```", pages)[1], example)
    example["test_a_card_that_computes_wrongly_is_not_offered"](rig, serve)
