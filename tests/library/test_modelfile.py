import codecs

import pytest
from msgspec import structs

from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.library.model_spec import read_modelfile
from moorage.plugins.sources.library.modelfile import ModelfileError
from moorage.sdk import MoorageError, Options
from moorage.sdk.store import StoredMessage, render_modelfile
from tests.library.samples import write_gguf

CLEAN = '''\
# A pirate
FROM base:7b
PARAMETER temperature 0.7
PARAMETER stop "<|end|> "
PARAMETER stop ###
SYSTEM """Parle « pirate ».
  Say "arr" # often
"""
MESSAGE user Who's there? #1
MESSAGE assistant "Me,
matey"
LICENSE MIT
'''


@pytest.fixture
def read(tmp_path):
    def read_text(content):
        (tmp_path / "Modelfile").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_modelfile(tmp_path / "Modelfile")

    return read_text


def test_every_instruction_is_read(read):
    spec = read(CLEAN)
    assert (spec.base, spec.licenses, spec.warnings) == ("base:7b", ["MIT"], [])
    assert spec.options == Options(temperature=0.7, stop=("<|end|> ", "###"))
    assert spec.system == 'Parle « pirate ».\n  Say "arr" # often\n'
    assert spec.messages == [
        StoredMessage("user", "Who's there? #1"),
        StoredMessage("assistant", "Me,\nmatey"),
    ]


VARIANTS = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "Notepad ANSI": CLEAN.encode("cp1252"),
    "no last newline": CLEAN.rstrip(),
    "lower case": CLEAN.replace("FROM", "from").replace("PARAMETER temperature", "Parameter Temperature"),
    "indented, with tabs": CLEAN.replace("PARAMETER ", " \tPARAMETER\t"),
    "no-break spaces": CLEAN.replace("FROM ", "FROM\u00a0"),
    "comments after values": CLEAN.replace("0.7", "0.7  # warm")
    .replace('\n"""', '\n""" # end')
    .replace("7b", "7b # x"),
    "equals sign": CLEAN.replace("temperature 0.7", "temperature=.7"),
    "spaced equals sign": CLEAN.replace("temperature 0.7", "temperature = 0.7"),
    "colons": CLEAN.replace("temperature", "temperature:").replace("FROM", "FROM:").replace("user", "user:"),
    "quoted values": CLEAN.replace("0.7", '"0.7"').replace("base:7b", "'base:7b'"),
    "curly quotes": CLEAN.replace('"<|end|> "', "“<|end|> ”")
    .replace('"Me', "“Me")
    .replace('matey"', "matey”"),
}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, variant):
    assert read(variant) == read(CLEAN)


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ('SYSTEM "Yes" is all that you say', "system", '"Yes" is all that you say'),
        ('SYSTEM ""', "system", ""),
        ("SYSTEM : starts with a colon", "system", ": starts with a colon"),
        (
            'TEMPLATE """{{ if eq .Role "user" }}x{{ end }}""""',
            "template",
            '{{ if eq .Role "user" }}x{{ end }}"',
        ),
        ("PARAMETER stop =", "options", Options(stop=("=",))),
        ("PARAMETER stop 42", "options", Options(stop=("42",))),
        ("PARAMETER num_predict -1", "options", Options(num_predict=-1)),
        ("PARAMETER num_ctx 8k", "options", Options(num_ctx=8192)),
    ],
)
def test_awkward_values(read, line, field, value):
    assert getattr(read(f"FROM m\n{line}\n"), field) == value


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ("SYSTEN hello", "line 2: 'SYSTEN' is not an instruction. Did you mean SYSTEM"),
        ("SYSTEM one\ntwo lines", 'line 3: .*between """'),
        ('SYSTEM """open\nand never closed', "line 2: .*never closed"),
        ('SYSTEM "open\nPARAMETER stop "x"', "line 2: .*never closed"),
        ('SYSTEM """open\nTEMPLATE """x"""', "line 2: .*never closed"),
        ("SYSTEM", "line 2: SYSTEM needs a value"),
        ("PARAMETER temperature", "line 2: PARAMETER needs a name and a value"),
        ("PARAMETER temprature 1", 'line 2: .*Did you mean "temperature"'),
        ("PARAMETER temperature 0,7", "line 2: .*'0,7' is not valid"),
        ("PARAMETER temperature nan", "line 2: .*not valid"),
        ("PARAMETER top_k 1.5", "line 2: .*not valid"),
        ("\nPARAMETER top_p 7", "line 3: .*<= 1"),
        ("MESSAGE robot hi", "line 2: 'robot' is not a role"),
        ("FROM other", "line 2: There is a FROM already"),
        ("ADAPTER ./absent.gguf", "line 2: There is no file .*absent.gguf"),
    ],
)
def test_an_error_names_its_line(read, lines, complaint):
    with pytest.raises(ModelfileError, match=f"Modelfile: {complaint}"):
        read(f"FROM m\n{lines}\n")


@pytest.mark.parametrize(
    ("content", "complaint"), [(b"", "no FROM line"), (b"GGUF\3\0\0\0", "not a Modelfile")]
)
def test_what_is_no_modelfile_is_refused(read, content, complaint):
    with pytest.raises(MoorageError, match=complaint):
        read(content)


def test_what_has_no_effect_earns_a_warning(read):
    spec = read("FROM m\nRENDERER q\nPARSER q\nREQUIRES 0.14.0\nPARAMETER use_mmap false\nSYSTEM a\nSYSTEM b")
    signs = ["RENDERER, on line 2", "PARSER", "REQUIRES", "use_mmap", "replaces the one on line 6"]
    assert [sign in warning for sign, warning in zip(signs, spec.warnings, strict=True)] == [True] * 5
    assert spec.system == "b"


@pytest.mark.parametrize(
    "spelling", ["./my models/m.gguf", '"my models/m.gguf"', ".\\my models\\m.gguf", "my models"]
)
def test_paths_start_at_the_modelfile(read, tmp_path, spelling):
    path = write_gguf(tmp_path / "my models" / "m.gguf")
    assert list(read(f"FROM {spelling}").files.values()) == [path]


def test_an_escape_in_a_stop_string_earns_one_warning(read):
    spec = read('FROM base\nPARAMETER stop "\\n"\nPARAMETER stop "\n"')
    assert spec.options.stop == ("\\n", "\n")
    assert ["backslash" in warning for warning in spec.warnings] == [True]


@pytest.mark.parametrize(
    "system", ['Say "hi"', 'def f():\n    """Doc."""\n    pass', 'a """ # b\nc', " Zoë\n"]
)
def test_a_printed_modelfile_reads_back(read, tmp_path, system):
    model = structs.replace(describe("m", [write_gguf(tmp_path / "m.gguf")]), system=system)
    assert read(render_modelfile(model)).system == system
