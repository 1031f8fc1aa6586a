"""Holds the manual against the code."""

import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import msgspec
import pytest

from moorage import sdk
from moorage.core import hookspecs
from moorage.core.plugins import HOOKS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("hook", HOOKS)
def test_each_hook_is_documented_with_its_arguments_and_contract(hook):
    spec = getattr(hookspecs, hook)
    arguments = re.search(rf"`{hook}\((.*)\) ->", page("hooks.md"))[1]
    assert re.findall(r"(\w+):", arguments) == list(inspect.signature(spec).parameters)
    assert inspect.getdoc(spec) in page("hooks.md")


def test_every_type_of_the_contract_is_in_the_sdk():
    sources = [ROOT / "core/moorage/core/errors.py", *ROOT.glob("core/moorage/core/types/*.py")]
    classes = {
        name for path in sources for name in re.findall(r"^class ([A-Z]\w+)", path.read_text(), re.MULTILINE)
    }
    assert classes <= set(sdk.__all__)


def test_each_built_in_plugin_and_example_is_listed():
    plugins = [entry.name for entry in entry_points(group="moorage") if entry.dist.name == "moorage"]
    examples = [path.parent.name for path in ROOT.glob("examples/plugins/*/pyproject.toml")]
    assert [name for name in (*plugins, *examples) if f"`{name}`" not in page("plugins.md")] == []


def test_the_architecture_walks_through_functions_that_exist():
    core = "".join(path.read_text() for part in ("sdk", "core") for path in ROOT.glob(f"{part}/**/*.py"))
    walks = page("architecture.md").split("## A request")[1].split("## The runner")[0]
    names = set(re.findall(r"`(?:([A-Z]\w+)\.|[a-z]+\.)?(\w+)`", walks))
    classes = dict(re.findall(r"^class (\w+)(.*?)(?=^\S)", core + "\n.", re.MULTILINE | re.DOTALL))
    missing = [
        n for owner, n in names if not re.search(rf"(def|class) {n}\b", classes[owner] if owner else core)
    ]
    assert len(names) > 30 and missing == []


def test_each_limit_is_stated():
    assert [
        f.name for f in msgspec.structs.fields(sdk.Limits) if f"`{f.name}`" not in page("server.md")
    ] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [path.name for path in PAGES[3:] if f"docs/{path.name}" not in readme] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", path.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
