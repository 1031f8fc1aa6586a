"""Fetching the engine's source with the real installers, from an index that is a folder."""

import hashlib
import io
import os
import shutil
import tarfile

import pytest
import uv

from moorage.sdk import MoorageError
from moorage.sdk.backends import engine_version
from moorage.sdk.packages import _installers, engine_cache, engine_source, given_source
from moorage.sdk.packages._source import SHA256
from tests.backends.index import Index

TOP = f"llama_cpp_python-{engine_version()}"
METADATA = f"Metadata-Version: 2.2\nName: llama-cpp-python\nVersion: {engine_version()}\n"
BACKEND = f"""import pathlib, shutil

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    info = pathlib.Path(folder, "{TOP}.dist-info")
    info.mkdir()
    shutil.copy("PKG-INFO", info / "METADATA")
    return info.name
"""
FILES = {
    "PKG-INFO": METADATA,
    "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "backend.py": BACKEND,
    "llama_cpp/__init__.py": f'__version__ = "{engine_version()}"',
    "vendor/llama.cpp/CMakeLists.txt": "project(small)",
}


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A small source archive, in the only index that pip and uv are set to use."""
    page = tmp_path / "index/llama-cpp-python/index.html"
    page.parent.mkdir(parents=True)
    page.write_text(f'<!DOCTYPE html><a href="{TOP}.tar.gz">{TOP}.tar.gz</a>')
    path = page.with_name(f"{TOP}.tar.gz")
    with tarfile.open(path, "w:gz") as tar:
        for name, text in FILES.items():
            member = tarfile.TarInfo(f"{TOP}/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    index = (tmp_path / "index").as_uri()
    pip = {"PIP_INDEX_URL": index, "PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    for name, value in (pip | {"UV_DEFAULT_INDEX": index, "UV_NO_CONFIG": "1", "UV_NO_CACHE": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return path


@pytest.mark.parametrize(("installer", "other"), [("uv", "PIP_INDEX_URL"), ("pip", "UV_DEFAULT_INDEX")])
async def test_the_source_comes_from_the_users_own_index_once(
    archive, tmp_path, monkeypatch, installer, other
):
    if not shutil.which(installer):
        pytest.skip(f"{installer} is not installed")
    monkeypatch.setenv(other, (tmp_path / "no-index").as_uri())
    monkeypatch.setitem(SHA256, engine_version(), hashlib.sha256(archive.read_bytes()).hexdigest())
    tree = await engine_source()
    assert (tree / "CMakeLists.txt").read_text() == "project(small)"
    archive.unlink()
    assert await engine_source() == tree


async def test_an_archive_with_another_hash_is_never_unpacked(archive, tmp_path):
    with pytest.raises(MoorageError, match="was discarded: its hash is") as caught:
        await engine_source()
    assert hashlib.sha256(archive.read_bytes()).hexdigest() in caught.value.cause
    assert [path.name for path in engine_cache().rglob("*") if path.suffix != ".lock"] == ["downloads"]


async def test_a_source_that_cannot_be_fetched_can_be_put_where_the_error_says(
    archive, tmp_path, monkeypatch
):
    """As behind a password that only uv has. This uv is known only as `uv run` makes it known."""
    monkeypatch.setattr(_installers, "find_spec", lambda _: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("UV", uv.find_uv_bin())
    with Index() as index:
        index.publish("simple/llama-cpp-python", archive.name, archive.read_bytes())
        index.login = "ann:secret"
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{index.url}/simple".replace("//", "//ann:secret@"))
        with pytest.raises(MoorageError, match=r"uv: \S+ answered 401") as caught:
            await engine_source()
        index.shutdown()
    assert "secret" not in str(caught.value)
    shutil.unpack_archive(archive, tmp_path)
    (tmp_path / TOP).rename(caught.value.remedy.rpartition(" to ")[2].rstrip("."))
    assert ((await engine_source()) / "CMakeLists.txt").is_file()


async def test_a_folder_in_its_place_that_is_not_the_source_is_refused(archive):
    (engine_cache() / f"source-{engine_version()}").mkdir(parents=True)
    with pytest.raises(MoorageError, match=r"does not hold the source.* Delete "):
        await engine_source()


def test_the_installed_engine_has_a_recorded_hash():
    assert engine_version() in SHA256


def test_a_given_source_may_be_the_archives_top_or_the_tree_within(request):
    tree = request.getfixturevalue("engine_source").resolve()
    assert given_source(tree) == given_source(tree.parent.parent) == tree


def test_a_given_source_of_another_version_is_refused(tmp_path):
    with pytest.raises(MoorageError, match="does not hold the source"):
        given_source(tmp_path)
    (tmp_path / "llama_cpp").mkdir()
    (tmp_path / "llama_cpp/__init__.py").write_text('__version__ = "0.3.1"')
    with pytest.raises(MoorageError, match=r"holds version 0\.3\.1"):
        given_source(tmp_path)
