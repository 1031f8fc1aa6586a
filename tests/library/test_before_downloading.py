"""What cannot work is refused, and what is costly is agreed to, before any weights are downloaded."""

import os
import re

import pytest

from moorage.plugins.sources.convert import UnsupportedError
from moorage.plugins.sources.servable import ARCHITECTURES
from moorage.sdk import KIB, MIB, BadRequestError
from moorage.sdk.files import extend_sparsely
from tests.library.samples import byte_tokenizer, files_in, write_checkpoint, write_gguf
from tests.library.test_converter import QWEN
from tests.terminal.screen import ENTER, MOORAGE, Terminal


@pytest.mark.parametrize("architecture", ["T5ForConditionalGeneration", "UMT5Model", "LLaDAModelLM"])
async def test_a_checkpoint_that_cannot_be_served_is_refused_by_its_config(
    machine, hub, cdn, tmp_path, architecture
):
    name = hub.publish("a/m", files_in(write_checkpoint(tmp_path / "m", architectures=[architecture])))
    with pytest.raises(BadRequestError, match=rf"model \({architecture}\), which Moorage cannot serve"):
        await machine.pull(name)
    assert cdn.requests == []


@pytest.mark.parametrize(
    ("family", "keys"), [("t5", {}), ("dream", {}), ("qwen3", {"qwen3.pooling_type": 4})]
)
async def test_a_gguf_that_cannot_be_served_is_refused_by_its_header(
    machine, hub, registry, cdn, tmp_path, family, keys
):
    data = write_gguf(tmp_path / "m.gguf", architecture=family, keys=keys, kib=2048).read_bytes()
    for name in (hub.publish("a/m", {"m.gguf": data}), registry.publish("m:latest", ("model", data))):
        with pytest.raises(BadRequestError, match="cannot serve"):
            await machine.pull(name)
    assert cdn.sent < MIB and not machine.blobs()


async def test_an_unknown_architecture_is_downloaded_only_for_a_table_with_a_command(
    machine, hub, registry, cdn, tmp_path
):
    data = write_gguf(tmp_path / "m.gguf", architecture="next-year", kib=2048).read_bytes()
    for name in (hub.publish("a/m", {"m.gguf": data}), registry.publish("m:latest", ("model", data))):
        with pytest.raises(BadRequestError, match='"next-year", which the engine does not know'):
            await machine.pull(name)
    assert cdn.sent < MIB and not machine.blobs()
    machine.configure('[models.other]\nsource = "huggingface.co/a/m"')
    with pytest.raises(BadRequestError, match="does not know"):
        await machine.pull("hf.co/a/m")
    for table in ('[models.other]\nsource = "huggingface.co/a/m"', '[models."hf.co/a/m"]'):
        machine.configure(f'{table}\ncommand = "serve {{model}} {{port}}"')
        await machine.pull("hf.co/a/m")
    assert machine.blobs()


def test_the_known_architectures_are_the_engines(engine_source):
    source = (engine_source / "src/llama-arch.cpp").read_text("utf-8")
    assert sorted(re.findall(r'\{ LLM_ARCH_\w+, +"([\w.-]+)"', source)) == ARCHITECTURES


async def test_the_built_in_converter_is_tried_on_the_headers_first(machine, hub, cdn, tmp_path):
    machine.configure("[plugins.library]\nuse_converter = false")
    odd = byte_tokenizer() | {"pre_tokenizer": {"type": "Whitespace"}}
    with pytest.raises(UnsupportedError, match="prepares text"):
        await machine.pull(hub.publish("a/m", files_in(write_checkpoint(tmp_path / "m", tokenizer=odd))))
    assert cdn.sent < 8 * KIB


@pytest.mark.slow
async def test_the_engines_converter_is_tried_on_the_tokenizer_first(
    machine, hub, cdn, tmp_path, converter_settings, monkeypatch
):
    monkeypatch.undo()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    machine.configure(f"[plugins.library]\n{converter_settings}")
    files = files_in(write_checkpoint(tmp_path / "m", **QWEN))
    with pytest.raises(UnsupportedError, match="converter failed"):
        await machine.pull(hub.publish("a/m", files))
    assert cdn.sent < 8 * KIB


def test_the_converter_is_installed_only_once_a_person_at_a_terminal_agrees(
    machine, hub, cdn, tmp_path, engine_source
):
    """Its cache has the engine's source and no converter, and the only package index has no packages."""
    cache = tmp_path / "cache/moorage/engine"
    cache.mkdir(parents=True)
    (cache / engine_source.parents[1].name).symlink_to(engine_source.parents[1])
    machine.configure('[plugins.library]\ntorch_index = ""')
    name = hub.publish("a/m", files_in(write_checkpoint(tmp_path / "m", **QWEN)))
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "MOORAGE_HOME": str(machine.home)}
    env |= {"MOORAGE_CONFIG": str(machine.config_path), "MOORAGE_HOST": hub.host}
    env |= {"UV_OFFLINE": "1", "PIP_NO_INDEX": "1"}
    for answer, ending in (("", "you chose not to install it"), ("y", "installed once: downloading")):
        with Terminal([*MOORAGE, "pull", name], env, columns=400) as terminal:
            terminal.wait(lambda lines: lines[-1].endswith("[y/N]") and "300 MB" in lines[-1])
            terminal.child.send(answer + ENTER)
            terminal.wait(lambda lines, ending=ending: ending in " ".join(lines))
    assert cdn.sent < 16 * KIB


def test_a_stand_in_is_a_hole_that_is_made_without_truncate(tmp_path):
    with (tmp_path / "f").open("wb") as file:
        file.write(b"start")
        extend_sparsely(file, 5)
        extend_sparsely(file, 2**35)
    with (tmp_path / "f").open("rb") as file:
        status = os.fstat(file.fileno())
        assert (file.read(6), status.st_size) == (b"start\0", 2**35) and status.st_blocks < 1000
