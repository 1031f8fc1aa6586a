"""The kit for a machine with no network, where a missing file cannot be fetched."""

import shutil

import pytest

from benchmarks.kit.__main__ import engine_files
from benchmarks.peers.programs import configure_llama_server


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_trimmed_source_has_all_that_llama_server_is_made_of(engine_source, tmp_path):
    top = engine_source.parents[1]
    for path in engine_files(top):
        copy = tmp_path / path.relative_to(top)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    configure_llama_server(tmp_path / engine_source.relative_to(top), tmp_path / "build")
    assert (tmp_path / "build/tools/server/CMakeFiles/llama-server.dir").is_dir()
