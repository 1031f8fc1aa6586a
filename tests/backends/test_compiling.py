"""Running the real CMake, on a project of one file."""

import pytest
from filelock import FileLock

from moorage.plugins.llama.backends.install.build_config import make_build_config
from moorage.plugins.llama.backends.install.compiling import Build
from moorage.sdk import MoorageError
from moorage.sdk.backends import BuildRecord, engine_version, read_folder

PROJECT = """cmake_minimum_required(VERSION 3.14)
project(small C)
add_library(ggml-rpc MODULE module.c)
set_target_properties(ggml-rpc PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
"""


@pytest.fixture
def build(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    return Build(make_build_config("rpc", (), None), tmp_path, tmp_path / "cache", tmp_path / "toolkit")


async def run(build):
    return [step async for step in build.run(jobs=1)]


async def test_a_failed_build_quotes_the_compiler_and_can_be_resumed(build, tmp_path):
    (tmp_path / "module.c").write_text("#error the toolkit is unhappy\n")
    with pytest.raises(MoorageError, match="the toolkit is unhappy") as caught:
        await run(build)
    assert str(build.log) in caught.value.remedy

    (tmp_path / "module.c").write_text("int answer = 42;\n")
    assert (await run(build))[-1] == ("compiling ggml-rpc", 100)
    (tmp_path / "out").mkdir()
    build.export(tmp_path / "out")
    backend = read_folder(tmp_path / "out", "out")
    assert (backend.kind, backend.problems) == ("rpc", ())
    record = BuildRecord.read(tmp_path / "out")
    assert (record.engine_version, record.toolkit_folder) == (engine_version(), str(tmp_path / "toolkit"))


async def test_two_builds_never_share_a_folder(build):
    build.folder.mkdir(parents=True)
    with FileLock(build.folder / "build.lock"), pytest.raises(MoorageError, match="Another build is running"):
        await run(build)
