"""The last release's own files, from the repository's history."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest

RELEASE = "1199e00"
_PACKAGES = ("core", "sdk", "plugins")


def extract(folder, *paths):
    archive = subprocess.run(
        ["git", "archive", RELEASE, *paths], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def install(folder):
    """The environment in which the release's code, with its own entry points, is what runs."""
    extract(folder, "pyproject.toml", *_PACKAGES)
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    record = folder / "core" / "moorage-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: moorage\nVersion: 0.1.0\n")
    plugins = "".join(f"{name} = {module}\n" for name, module in project["entry-points"]["moorage"].items())
    (record / "entry_points.txt").write_text(f"[moorage]\n{plugins}")
    return {"PYTHONPATH": os.pathsep.join(str(folder / package) for package in _PACKAGES)}
