import math

import pytest

from moorage.core.config.address import parse_listen
from moorage.core.config.document import find_lines
from moorage.core.config.quantities import parse_bytes
from moorage.sdk import GIB, ConfigError
from moorage.sdk.config import QuantityError, parse_count, parse_seconds

READ = {
    parse_seconds: {
        0: 0, 1.5: 1.5, "300": 300, "0s": 0, "-0": 0, "250ms": 0.25, "5m": 300, " 5 Minutes ": 300,
        "1h30m": 5400, "1h 30m": 5400, "1.5h": 5400, "2d": 172800, "1e3": 1000, "+5s": 5,
        -1: math.inf, "-1": math.inf, "-1m": math.inf, "Forever": math.inf, 10**400: math.inf,
    },
    parse_bytes: {0: 0, "512": 512, "1GiB": GIB, "1g": GIB, "1.5 Gi": GIB * 1.5, "512 MB": 512e6},
    parse_count: {7: 7, "32k": 32768, "32 K": 32768, "32,768": 32768, "1.5k": 1536, "1m": 2**20},
}  # fmt: skip
REFUSED = {
    parse_seconds: ["", "-", "m", "5x", "1h30", "1,5h", "never", "nan", math.nan, True, None, [1]],
    parse_bytes: ["", -1, "-1G", "1,5GB", "1.000", "10%", 0.5, math.inf, "1GiBs", 2**63, True],
    parse_count: ["", -1, "32.000", "32,76", "0.3k", "32kb", "1e3", 1.5, "٣", True],
}


@pytest.mark.parametrize("parse", READ)
def test_quantities_are_read_as_people_spell_them(parse):
    assert {spelling: parse(spelling) for spelling in READ[parse]} == READ[parse]


@pytest.mark.parametrize(
    ("parse", "value"), [(parse, value) for parse in REFUSED for value in REFUSED[parse]]
)
def test_an_unclear_quantity_is_refused_with_an_example(parse, value):
    with pytest.raises(QuantityError, match="Write it like"):
        parse(value)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.0.0.2:80", ("10.0.0.2", 80)),
        ("localhost", ("localhost", 11434)),
        ("8080", ("127.0.0.1", 8080)),
        (":8080", ("0.0.0.0", 8080)),
        ("[::1]:0", ("::1", 0)),
        ("::", ("::", 11434)),
        (" HTTP://box.local:81/ ", ("box.local", 81)),
    ],
)
def test_addresses(text, address):
    assert parse_listen(text) == address


@pytest.mark.parametrize("text", ["", ":", "http://", "a:b", "a:65536", "[a]:1", "a b", "a:1/v1", "ftp://a"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        parse_listen(text)


def test_lines_are_not_fooled_by_strings_or_comments():
    text = (
        'a = """\n[fake]\nb = \\"""""\n'
        "# c = 1\n"
        '[ x . "y.z" ] # ]\n'
        "when = 1979-05-27 07:32:00\n"
        "list = [\n  '#', # ,\n  { b.c = [1] },\n]\n"
        "[[t]]\n[[t]]\n[t.u]\nv = ''\n"
    )
    keys = [("x", "y.z", "list", 1, "b", "c", 0), ("t", 1, "u", "v"), ("t", 1, "absent"), ("a",), ("fake",)]
    assert find_lines(text, keys) == [9, 14, 12, 1, 0]
