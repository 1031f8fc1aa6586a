import contextlib
import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from moorage.core.config.address import format_address, parse_listen
from moorage.core.config.conflicts import find_conflicts
from moorage.core.config.document import find_lines
from moorage.core.config.quantities import parse_bytes
from moorage.core.config.tables import build_config, check_tables
from moorage.core.plugins import PluginManager
from moorage.sdk import BadRequestError, Config, ConfigError, Limits, ModelSettings, Options, ServerSettings
from moorage.sdk.config import QuantityError, parse_count, parse_seconds
from moorage.sdk.files import decode_text

spellings = st.text("0123456789.,_ -+eEkmgibshd:[]/") | st.text()
scalars = spellings | st.integers() | st.floats() | st.booleans() | st.dates()
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5
)


@pytest.fixture(scope="module")
def registry():
    return PluginManager()


@given(st.sampled_from([parse_seconds, parse_bytes, parse_count]), values)
def test_a_quantity_is_a_number_that_reads_as_itself_or_is_refused(parse, value):
    with contextlib.suppress(QuantityError):
        number = parse(value)
        assert number >= 0
        assert parse(number) == number


@given(st.integers(0, 999), st.integers(0, 999), st.integers(0, 999))
def test_the_parts_of_a_duration_add_up(hours, minutes, millis):
    assert math.isclose(
        parse_seconds(f"{hours}h{minutes}m{millis}ms"), hours * 3600 + minutes * 60 + millis / 1e3
    )


@given(spellings | st.ip_addresses().map(str))
def test_an_address_reads_back_as_it_is_written_or_is_refused(text):
    try:
        address = parse_listen(text)
    except ConfigError:
        return
    assert parse_listen(format_address(*address)) == address


@given(
    st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc"]))),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_survives_any_way_of_saving_it(lines, encoding, newline):
    assert decode_text(newline.join(["#", *lines]).encode(encoding)) == "\n".join(["#", *lines])


@given(st.binary())
def test_any_bytes_are_text_or_are_refused(data):
    with contextlib.suppress(BadRequestError):
        assert "\r" not in decode_text(data)


def quote(text):
    return json.dumps(text, ensure_ascii=False)


awkward = st.text("ab\"'\\#[]{}=,. \né")
toml_values = st.recursive(
    awkward.map(quote)
    | awkward.map(lambda text: '"""' + text.replace("\\", "\\\\").replace('"', '\\"') + '"""')
    | awkward.map(lambda text: "'''" + text.replace("'", "") + "''''")
    | st.sampled_from(["1", "-1.5e3", "true", "1979-05-27 07:32:00"]),
    lambda inner: (
        st.lists(inner).map(lambda items: "[ # ]\n" + "".join(f"{item},\n" for item in items) + "]")
        | st.dictionaries(awkward, inner).map(
            lambda table: "{" + ", ".join(f"{quote(key)} = {value}" for key, value in table.items()) + "}"
        )
    ),
    max_leaves=5,
)


@given(st.dictionaries(awkward, st.dictionaries(awkward, toml_values, max_size=3), max_size=3))
def test_every_key_is_found_on_its_own_line(tables):
    text, expected = "", {}
    for table, pairs in tables.items():
        text += f"[{quote(table)}] # '\n"
        for key, value in pairs.items():
            expected[table, key] = text.count("\n") + 1
            text += f"{quote(key)} = {value}\n"
    assert find_lines(text, list(expected)) == list(expected.values())


PLACES = [
    *(("server", name) for name in ServerSettings.__struct_fields__),
    *(("limits", name) for name in Limits.__struct_fields__),
    *(("models", "m", name) for name in ModelSettings.__struct_fields__),
    *(("defaults", "options", name) for name in Options.__struct_fields__),
    *[("plugins", "disable"), ("plugins", "rocm", "root"), ("plugins",), ("models",), ("backends", "paths")],
]


@given(st.sampled_from(PLACES), values)
def test_any_value_of_any_key_is_a_fault_there_or_reaches_a_child_intact(registry, place, value):
    for name in reversed(place):
        value = {name: value}
    tables, faults = check_tables(value, registry, lambda _: Path("/folder"))
    assert all(fault.key[: len(place)] == place for fault in faults)
    if not faults:
        config = build_config(tables, home="/home", path=None, disabled=())
        assert all(conflict.cause for conflict in find_conflicts(config))
        assert msgpack.decode(msgpack.encode(config), type=Config) == config
