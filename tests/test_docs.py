"""Holds the manual against the code."""

import ast
import pydoc
import re
from importlib.metadata import entry_points
from pathlib import Path

import msgspec
import pytest

from moorage import sdk
from tests import reference
from tests.release.surface import public_modules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_generated_pages_are_current(name):
    assert page(name) == reference.PAGES[name](), "run `python -m tests.reference`"


def test_every_public_name_has_a_docstring():
    names = [(module.__name__, name) for module in public_modules() for name in module.__all__]
    assert len(names) > 200 and [name for name in names if not reference.docstring(*name)] == []


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "sdk":
            yield f"moorage.sdk.{node.attr}"


def private(names):
    modules = public_modules()
    public = {f"{m.__name__}.{name}" for m in modules for name in m.__all__} | {m.__name__ for m in modules}
    return sorted({name for name in names if name.startswith("moorage.") and name not in public})


@pytest.mark.parametrize("folder", ["plugins", "examples"])
def test_plugins_import_only_public_names(folder):
    names = {name for path in ROOT.glob(f"{folder}/**/*.py") for name in imports_of(path.read_text())}
    own = {name for name in names if folder == "plugins" and name.startswith("moorage.plugins.")}
    assert "moorage.sdk.hookimpl" in names and private(names - own) == []


def test_every_python_name_in_the_manual_is_public():
    text = "".join(path.read_text() for path in PAGES if path.name != "CHANGELOG.md")
    snippets = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    in_prose = re.findall(r"`@?(?:moorage\.)?(sdk(?:\.\w+)+)", text)
    names = {name for snippet in snippets for name in imports_of(snippet)} | {
        f"moorage.{n}" for n in in_prose
    }
    assert len(names) > 20 and private(names) == []


def test_help_shows_the_fields_of_every_public_struct():
    values = [getattr(module, name) for module in public_modules() for name in module.__all__]
    for struct in (value for value in values if isinstance(value, msgspec.StructMeta)):
        text = pydoc.render_doc(struct, renderer=pydoc.plaintext)
        assert [name for name in struct.__struct_fields__ if name not in text] == []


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
