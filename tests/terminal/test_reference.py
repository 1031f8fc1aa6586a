"""The manual's list of commands and flags is the one that `--help` prints."""

import re
from pathlib import Path

import pytest

from moorage.core.cli.main import main

PAGE = (Path(__file__).parents[2] / "docs/commands.md").read_text("utf-8")
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
EVERYWHERE = {"-h", "--help", "--config"}


def flags_by_command(capsys, *words):
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    options, _, commands = capsys.readouterr().out.partition("\ncommands:\n")
    if not commands:
        spellings = re.findall(r"^  (-.*?)(?:  |$)", options, re.MULTILINE)
        return {" ".join(words): set(FLAG.findall(" ".join(spellings))) - EVERYWHERE}
    found = {}
    for word in re.findall(r"^    (\w+)", commands, re.MULTILINE):
        found |= flags_by_command(capsys, *words, word)
    return found


def test_each_command_is_documented_with_exactly_its_flags(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MOORAGE_HOME", str(tmp_path))
    monkeypatch.setenv("NO_COLOR", "1")
    rows = dict(re.findall(r"^\| `([a-z]+(?: [a-z]+)?)[^`]*` \|(.*?)\|", PAGE, re.MULTILINE))
    rows["run"] = PAGE.split("\n### run\n")[1].split("\n## ")[0]
    assert {command: set(FLAG.findall(flags)) for command, flags in rows.items()} == flags_by_command(capsys)
