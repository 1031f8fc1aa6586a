"""Whatever a file holds, its reader gives an answer or a `MoorageError`."""

import contextlib
import io
import json
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec import structs

from moorage.plugins.sources.convert import Checkpoint
from moorage.plugins.sources.convert.writer import write_gguf as convert
from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.huggingface.variants import choose, variants
from moorage.plugins.sources.library.model_spec import read_modelfile
from moorage.sdk import Message, MoorageError, Options
from moorage.sdk.gguf import Header, IncompleteError
from moorage.sdk.store import Manifest, Name, blob_name, read_options, render_modelfile
from tests.library.samples import byte_tokenizer, write_checkpoint, write_gguf

EDITS = st.lists(st.tuples(st.integers(0, 4000), st.binary(min_size=1, max_size=8)), min_size=1, max_size=4)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


def edited(data, edits, within):
    changed = bytearray(data)
    for place, new in edits:
        changed[place % within : place % within + len(new)] = new
    return bytes(changed)


def with_a_change(value, data):
    """`value`, with one thing somewhere inside it replaced."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 4)) == 4:
        return data.draw(JSON)
    changed = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed[key] = with_a_change(value[key], data)
    return changed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@pytest.fixture(scope="module")
def sound(folder):
    keys = {"a.list": [1, 2], "llama.pooling_type": 1, "tokenizer.ggml.tokens": ["t"] * 260}
    return write_gguf(folder / "sound.gguf", keys=keys, tensors=["one", "two"])


@given(edits=EDITS, at_the_start=st.booleans())
def test_a_changed_gguf_is_described_or_refused(sound, edits, at_the_start):
    data, path = sound.read_bytes(), sound.with_name("changed.gguf")
    path.write_bytes(edited(data, edits, 260 if at_the_start else len(data) - 2048))
    with contextlib.suppress(MoorageError):
        assert describe("m", [path]).size_bytes == len(data)


@given(length=st.integers(0, 3000))
def test_the_start_of_a_gguf_gives_its_header_or_asks_for_more(sound, length):
    data = sound.read_bytes()
    whole = Header.parse(io.BytesIO(data), len(data), "m")
    try:
        assert Header.parse(io.BytesIO(data[:length]), len(data), "m") == whole
    except IncompleteError:
        assert length < whole.data_offset


PIECES = [
    "FROM m",
    "FROM ",
    "SYSTEM ",
    "PARAMETER ",
    "stop ",
    "seed ",
    "MESSAGE user ",
    "DRAFT ",
    '"',
    '"""',
    "“",
    "#",
    "\n",
    "=",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=14).map("".join) | st.binary())
def test_any_modelfile_is_read_or_refused(folder, content):
    (folder / "Modelfile").write_bytes(content if isinstance(content, bytes) else content.encode())
    with contextlib.suppress(MoorageError):
        spec = read_modelfile(folder / "Modelfile")
        assert spec.base is not None or spec.files


PROSE = st.lists(
    st.sampled_from(['"', "'", "#", " ", "\n", "=", ":", "“", "a", "é", "SYSTEMS"]), min_size=1
).map("".join)


@given(PROSE.filter(lambda text: '"""' not in text))
def test_a_rendered_modelfile_reads_back_the_same(folder, sound, text):
    messages, options = (Message(role="user", content=(text,)),), Options(stop=(text,))
    model = structs.replace(describe("m", [sound]), system=text, messages=messages, options=options)
    (folder / "Modelfile").write_text(render_modelfile(model), encoding="utf-8")
    spec = read_modelfile(folder / "Modelfile")
    assert (spec.system, spec.messages[0].content, spec.options) == (text, text, options)


@given(st.text("ab./:\\-_ \n\0", max_size=12) | st.text())
def test_a_name_stays_inside_the_store_and_spells_itself(text):
    if name := Name.parse(text):
        assert len(Path(*name).parts) == 4
        assert not any(part.startswith(".") for part in name)
        assert Name.parse(str(name)) == name
    assert Name.parse(Name.as_part(text))


@given(st.data())
def test_a_manifest_that_parses_names_only_blobs(data):
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{'a' * 64}", "size": 1}
    text = json.dumps(with_a_change({"schemaVersion": 2, "config": layer, "layers": [layer]}, data))
    try:
        manifest = Manifest.parse(text.encode(), "m")
    except MoorageError:
        return
    assert {blob_name(layer.digest) for layer in manifest.everything()} == {f"sha256-{'a' * 64}"}


@given(st.dictionaries(st.sampled_from(Options.__struct_fields__) | st.text(max_size=3), JSON))
@example({"temperature": "NULL"})
def test_every_parameter_is_taken_or_explained(parameters):
    options, faults = read_options(parameters)
    taken = {name for name, value in structs.asdict(options).items() if value is not None}
    assert taken == {name for name, value in parameters.items() if value is not None} - set(faults)


@given(
    st.sets(
        st.lists(st.sampled_from(["m", "-Q4_0", "-f16", ".", "_"]), max_size=4).map(
            lambda p: f"x{''.join(p)}.gguf"
        )
    )
)
def test_each_listed_tag_chooses_its_own_files_or_is_called_ambiguous(paths):
    for variant in (found := variants(paths)):
        try:
            assert choose(Name("hf.co", "o", "r", variant.tag), found) == variant
        except MoorageError as error:
            assert "more than one" in error.cause


@pytest.fixture(scope="module")
def checkpoint(folder):
    tokenizer = byte_tokenizer()
    tokenizer["model"]["vocab"] = {"a": 0, "b": 1, "ab": 2}
    single = [{"SpecialToken": {"id": "<|end|>"}}, {"Sequence": {"id": "A"}}]
    tokenizer["post_processor"] = {
        "type": "Sequence",
        "processors": [{"type": "TemplateProcessing", "single": single}],
    }
    written = write_checkpoint(
        folder / "checkpoint", tokenizer=tokenizer, rope_scaling={"type": "llama3", "factor": 2}
    )
    config = {"eos_token": {"content": "a"}, "chat_template": [{"name": "default", "template": "t"}]}
    (written / "tokenizer_config.json").write_text(json.dumps(config))
    (written / "generation_config.json").write_text('{"temperature": 1, "top_k": 1, "eos_token_id": [1]}')
    return {path.name: str(path) for path in written.iterdir()}


@given(data=st.data())
def test_a_changed_checkpoint_is_imported_or_refused(folder, checkpoint, data):
    file = data.draw(st.sampled_from(sorted(checkpoint)))
    content = Path(checkpoint[file]).read_bytes()
    if file.endswith(".json"):
        content = json.dumps(with_a_change(json.loads(content), data)).encode()
    else:
        length = int.from_bytes(content[:8], "little")
        header = json.dumps(with_a_change(json.loads(content[8 : 8 + length]), data)).encode()
        content = len(header).to_bytes(8, "little") + header + content[8 + length :]
    (folder / "changed").write_bytes(content)
    try:
        convert(
            Checkpoint("m", checkpoint | {file: str(folder / "changed")}),
            folder / "out",
            "F16",
            lambda *_: None,
        )
    except MoorageError:
        return
    assert describe("m", [folder / "out"]).details.family == "llama"
