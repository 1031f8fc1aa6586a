import json
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from moorage.plugins.llama.backends.install.build_config import parse_architectures
from moorage.sdk import BadRequestError
from moorage.sdk.backends import BuildRecord, read_folder

scalars = st.none() | st.integers() | st.text()
values = scalars | st.lists(scalars) | st.dictionaries(st.text(), scalars)
records = st.dictionaries(st.sampled_from(BuildRecord.__struct_fields__), values)


@given(st.binary() | records.map(lambda record: json.dumps(record).encode()))
def test_any_record_gives_a_backend_or_an_explained_problem(record):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "libggml-cuda.so").write_bytes(b"module")
        Path(folder, "backend.json").write_bytes(record)
        backend = read_folder(Path(folder), "any")
    assert backend.kind == "cuda"
    assert all(problem.code.startswith("backend_") and problem.remedy for problem in backend.problems)


@given(st.sampled_from(["cuda", "rocm", "rpc"]), st.lists(st.text() | st.text("0168.,; sm_gfxa")))
def test_architectures_are_refused_or_spelt_in_a_form_that_reads_back(kind, texts):
    try:
        parsed = parse_architectures(kind, texts)
    except BadRequestError as error:
        assert error.remedy
    else:
        assert parse_architectures(kind, parsed) == parsed
        assert all(word.isascii() and word.replace(".", "").isalnum() for word in parsed)


@given(st.integers(1, 99), st.integers(0, 9))
def test_every_spelling_of_a_compute_capability_is_the_same_one(major, minor):
    spellings = f"{major}.{minor}, {major}{minor};SM_{major}{minor} compute_{major}{minor}"
    assert parse_architectures("cuda", [spellings]) == (f"{major}.{minor}",)
