"""The example config and the manual, held against the code."""

import re
import tomllib
from pathlib import Path

import jsonschema
import pytest
from msgspec import structs

from moorage.core.config.environment import VARIABLES
from moorage.core.config.tables import File
from moorage.core.plugins import PluginManager
from moorage.plugins.diagnostics.schema import config_schema
from moorage.plugins.upstream.settings import UpstreamSettings

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "examples/moorage.toml").read_text(encoding="utf-8")
WITH_EXAMPLES = re.sub(r"^#(?=\S)", "", REFERENCE, flags=re.MULTILINE)
MANUAL = (ROOT / "docs/config.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def schema():
    registry = PluginManager()
    built_in = [p.name for p in registry.installed if p.distribution == "moorage"]
    return config_schema(File, {name: registry.manifests[name] for name in built_in})


def keys_in(schema):
    properties = schema.get("properties", {})
    return {(name, *rest) for name, inner in properties.items() for rest in keys_in(inner) or [()]}


def keys_of(table):
    nested = {name: keys_of(value) for name, value in table.items() if isinstance(value, dict)}
    return {(name, *rest) for name in table for rest in nested.get(name) or [()]}


def test_the_reference_as_it_stands_changes_nothing(read):
    startup, empty = read(REFERENCE), read().config
    assert structs.replace(startup.config, plugins={}) == empty
    for name in startup.config.plugins:
        kind = startup.plugins.manifests[name].settings
        assert startup.config.plugin_settings(name, kind) == kind()


def test_the_reference_shows_every_key_with_a_value_that_is_valid(read, schema):
    assert "coder" in read(WITH_EXAMPLES).config.models
    tables = tomllib.loads(WITH_EXAMPLES)
    jsonschema.validate(tables, schema)
    for table in tables.pop("models").values():
        tables["defaults"] |= table
    tables |= {"models": {}, "defaults": tables["defaults"] | {"env": {}}}
    assert {key for key in keys_in(schema) - keys_of(tables) if "options" not in key} == set()


@pytest.mark.parametrize(
    "text",
    [
        "[server]\nlisen = ':1'",
        "[server]\napi_keys = [{ name = 'a' }]",
        "[models.a]\nparallel = 65",
        "[models.a]\ncontext = 'big'",
        "[defaults]\nplacement = 'fast'",
        "[plugins.rocm]\nrot = '/'",
    ],
)
def test_the_schema_rejects_what_moorage_rejects(refusal, schema, text):
    assert refusal(text)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tomllib.loads(text), schema)


@pytest.mark.parametrize("table", ["server", "limits", "backends", "defaults"])
def test_the_manual_gives_each_key_with_its_meaning_and_its_default(read, schema, table):
    section = MANUAL.split(f"\n## `[{table}]`")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| `?(.*?)`? \| (.*) \|$", section, flags=re.MULTILINE)
    keys = schema["properties"][table]["properties"]
    assert {key: meaning for key, _, meaning in rows} == {key: keys[key]["description"] for key in keys}
    defaults = {key: default for key, default, _ in rows if default}
    assert defaults.keys() == {key for key in keys if "default" in keys[key]}
    config = read("".join(f"{table}.{key} = {value}\n" for key, value in defaults.items())).config
    assert config.defaults.plugin_settings(UpstreamSettings) == UpstreamSettings()
    assert structs.replace(config, defaults=structs.replace(config.defaults, extra={})) == read().config


def test_the_manual_names_every_option_and_variable(schema):
    options = schema["properties"]["defaults"]["properties"]["options"]["properties"]
    assert [name for name in (*options, *VARIABLES) if f"`{name}`" not in MANUAL] == []


def test_the_manuals_examples_are_valid(read, tmp_path):
    example, secret, including = re.findall(r"```toml\n(.*?)```", MANUAL, flags=re.DOTALL)
    assert read(secret, CI_KEY="s3cret").config.server.api_keys[0].key == "s3cret"
    (tmp_path / "shared.toml").write_text(example)
    (tmp_path / "keys.toml").write_text(secret)
    assert read(including, CI_KEY="s3cret").config.models["coder"].context == 16384
    assert read(example).config.models["coder"].placement == "gpu"
