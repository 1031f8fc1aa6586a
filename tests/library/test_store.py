"""Making, copying and removing models, and finding those that are not in the store."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from moorage.plugins.sources.library.cards import Card
from moorage.sdk import BadRequestError, ForbiddenError, NotFoundError
from moorage.sdk.store import Name, Store, StoreReader, render_modelfile
from moorage.sdk.store._store import KEEP_LEFTOVERS_SECONDS
from moorage.sdk.testing import run_cli
from tests.library.machine import CLIENT, Machine
from tests.library.samples import (
    content,
    snapshot,
    write_adapter,
    write_checkpoint,
    write_gguf,
    write_projector,
    write_shards,
)


@pytest.fixture
def file(tmp_path):
    return write_gguf(tmp_path / "disk" / "m.gguf", kib=64)


def codes(model):
    return [problem.code for problem in model.problems]


async def test_a_users_file_is_used_where_it_is_and_never_deleted(machine, file):
    before = snapshot(file.parent)
    await machine.create("mine", f"FROM {file}")
    assert (await machine.find("MINE:latest", CLIENT)).files == (str(file),)
    assert sum(blob.stat().st_size for blob in machine.store.glob("blobs/*")) < 1024
    await machine.remove("mine")
    assert (await machine.listed(), machine.blobs(), snapshot(file.parent)) == ({}, set(), before)


async def test_a_moved_or_changed_file_is_reported(machine, file):
    await machine.create("mine", f"FROM {file}")
    file.rename(moved := file.with_name("moved"))
    assert "moved or deleted" in (await machine.find("mine")).problems[0].message
    moved.rename(file)
    assert codes(await machine.find("mine")) == []
    write_gguf(file, kib=64, seed=5)
    assert "has changed" in (await machine.find("mine")).problems[0].message


async def test_a_model_inherits_what_its_modelfile_leaves_out(machine, file):
    await machine.create(
        "base", f"FROM {file}\nSYSTEM a\nTEMPLATE t\nPARAMETER top_k 1\nPARAMETER seed 2\nLICENSE L"
    )
    await machine.create("child", 'FROM base\nSYSTEM ""\nPARAMETER seed 3\nLICENSE M')
    await machine.remove("base")
    child = await machine.find("child")
    assert (child.system, child.template, child.license) == ("", "t", "L\nM")
    assert (child.options.top_k, child.options.seed, codes(child)) == (1, 3, [])


async def test_the_modelfile_that_show_prints_makes_the_same_model(machine, tmp_path):
    write_shards(tmp_path)
    write_projector(tmp_path / "sight.gguf")
    write_adapter(tmp_path / "lora.gguf")
    write_gguf(tmp_path / "draft.gguf")
    await machine.create(
        "first",
        "FROM ./m-00001-of-00003.gguf\nFROM ./sight.gguf\nADAPTER ./lora.gguf\nDRAFT ./draft.gguf\n"
        'SYSTEM """ two\n"lines" """\nMESSAGE user hi\nPARAMETER stop "a #b"\nPARAMETER top_p 0.5',
    )
    first = await machine.find("first")
    assert len(first.files) == 3
    assert [Path(path).stem for path in (first.projector, *first.adapters, first.draft)] == [
        "sight",
        "lora",
        "draft",
    ]
    await machine.create("second", render_modelfile(first))
    assert (await machine.find("second")).digest == first.digest


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ("ADAPTER ./disk/m.gguf", "not a LoRA adapter"),
        ("ADAPTER ./qwen.gguf", "adapter for qwen2, and the model is llama"),
        ("FROM ./other.gguf", "more than one model"),
        ("DRAFT ./Modelfile", "not a GGUF"),
    ],
)
async def test_parts_that_do_not_belong_are_refused_and_the_old_model_stays(
    machine, file, tmp_path, rest, complaint
):
    write_adapter(tmp_path / "qwen.gguf", "qwen2")
    write_gguf(tmp_path / "other.gguf")
    await machine.create("mine", f"FROM {file}\nSYSTEM old")
    with pytest.raises(BadRequestError, match=complaint):
        await machine.create("mine", f"FROM {file}\n{rest}")
    assert (await machine.find("mine")).system == "old"


async def test_a_missing_base_is_pulled(machine, registry, small):
    await machine.create("mine", f"FROM {registry.publish('m:latest', ('model', small))}\nSYSTEM s")
    assert len(await machine.listed()) == 2


async def test_a_folder_of_safetensors_is_imported_and_can_be_quantised(machine, tmp_path):
    write_checkpoint(tmp_path / "tuned")
    async with machine.host:
        await machine.create("full", "FROM ./tuned", "f16")
        await machine.create("less", "FROM full", "q4_0")
        with pytest.raises(BadRequestError, match="this model is Q4_0"):
            await machine.create("least", "FROM less", "q2_k")
    full, less = await machine.find("full"), await machine.find("less")
    assert (full.details.quantization, less.details.quantization) == ("F16", "Q4_0")
    assert less.size_bytes < full.size_bytes / 2


async def test_a_blob_goes_with_the_last_model_that_uses_it(machine, registry, small):
    await machine.pull(reference := registry.publish("m:latest", ("model", small)))
    await machine.copy(reference, "Team/Copy:v1")
    assert (await machine.find("team/copy:V1")).digest == (await machine.find(reference)).digest
    await machine.remove(reference)
    assert codes(await machine.find("team/copy:v1")) == []
    await machine.remove("team/copy:v1")
    assert (machine.blobs(), list(machine.store.glob("manifests/*"))) == (set(), [])


async def test_names_that_differ_only_in_case_are_one_model(machine, file):
    await machine.create("Mine", f"FROM {file}\nSYSTEM old")
    await machine.create("mINE", f"FROM {file}\nSYSTEM new")
    assert [(name, model.system) for name, model in (await machine.listed()).items()] == [
        ("Mine:latest", "new")
    ]


async def test_a_blob_that_someone_is_building_on_is_not_deleted(machine, registry, small):
    await machine.pull(reference := registry.publish("m:latest", ("model", small)))
    blob = Path((await machine.find(reference)).files[0])
    async with Store(machine.host.config).workspace() as work:
        work.keep(blob.name.replace("-", ":"))
        await machine.remove(reference)
        assert machine.blobs() == {blob.name}


async def test_many_writers_at_once_leave_every_model_whole(machine, registry, small):
    await machine.pull(reference := registry.publish("m:latest", ("model", small)))

    def churn(number):
        async def steps():
            own = Machine(machine.home.with_name(f"writer-{number}") / "home")
            (own.home / "models").symlink_to(machine.store)
            for _ in range(4):
                await own.create(f"brief-{number}", f"FROM {reference}\nSYSTEM shared")
                assert codes(await own.find(f"brief-{number}")) == []
                await own.remove(f"brief-{number}")

        asyncio.run(steps())

    await asyncio.gather(*(asyncio.to_thread(churn, number) for number in range(3)))
    assert [codes(model) for model in (await machine.listed()).values()] == [[]]
    assert len(machine.blobs()) == 2


async def test_leftovers_are_kept_for_a_while_and_then_swept(machine, file):
    store = Store(machine.host.config)
    async with store.workspace() as work:
        fresh, stale = (store.blob(work.add(data)) for data in (b"fresh", b"stale"))
    long_ago = stale.stat().st_mtime - KEEP_LEFTOVERS_SECONDS - 1
    os.utime(stale, (long_ago, long_ago))
    await machine.create("mine", f"FROM {file}")
    assert (fresh.exists(), stale.exists()) == (True, False)


async def test_a_damaged_model_is_listed_as_such_and_harms_no_other(machine, registry, small, file):
    await machine.pull(registry.publish("m:latest", ("model", small)))
    await machine.create("sound", f"FROM {file}")
    (manifest,) = machine.store.glob("manifests/*/library/m/latest")
    manifest.write_text(manifest.read_text()[:-5])
    assert sorted(map(codes, (await machine.listed()).values())) == [[], ["model_damaged"]]
    blobs = machine.blobs()
    await machine.copy("sound", "spare")
    await machine.remove("spare")
    assert machine.blobs() == blobs


@pytest.mark.parametrize(
    "name", ["", "../x", "a/../b", "a/b/c/d", "x:", "-x", "a b", "x\0", "x:..", "é", "x" * 200]
)
def test_a_name_that_could_leave_the_store_is_refused(name):
    with pytest.raises(BadRequestError, match="not a valid model name"):
        Name.require(name)


async def test_a_client_cannot_name_a_path(machine, file, monkeypatch):
    monkeypatch.chdir(file.parent)
    for reference in (str(file), "m.gguf", "./m.gguf"):
        assert (await machine.find(reference)).files == (str(file),)
        with pytest.raises(NotFoundError):
            await machine.find(reference, CLIENT)


@pytest.mark.parametrize(
    ("reference", "complaint"),
    [("absent.gguf", "no file .*absent.gguf"), ("./disk", "is a folder"), ("~nobody-at-all/m", "no file")],
)
async def test_a_wrong_path_gets_a_clear_error(machine, file, tmp_path, monkeypatch, reference, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((NotFoundError, BadRequestError), match=complaint):
        await machine.find(reference)


async def test_another_store_is_served_and_never_written(machine, registry, small, tmp_path):
    await machine.pull(reference := registry.publish("m:latest", ("model", small), ("system", b"theirs")))
    theirs = shutil.move(machine.store, tmp_path / "ollama")
    before = snapshot(theirs)
    assert (await machine.find(reference, CLIENT)).system == "theirs"
    with pytest.raises(ForbiddenError, match="in place"):
        await machine.remove(reference)
    await machine.copy(reference, "brief")
    await machine.remove("brief")
    await machine.copy(reference, "ours")
    assert snapshot(theirs) == before
    shutil.rmtree(theirs)
    assert content(await machine.find("ours")) == small


async def test_a_folder_is_served_by_file_name(machine, tmp_path):
    folder = tmp_path / "models"
    write_gguf(folder / "My Model (v2).Q4_0.gguf")
    write_shards(folder / "big", "big")
    write_shards(folder / "half", "half")[2].unlink()
    for publisher in ("a", "b"):
        write_gguf(folder / publisher / "same.gguf")
    write_adapter(folder / "lora.gguf")
    (folder / "._hidden.gguf").write_bytes(b"macOS")
    (folder / "broken.gguf").write_bytes(b"GGUF\3\0\0\0" + b"\xff" * 192)
    (folder / "loop").symlink_to(folder)
    machine.configure(f"[plugins.library]\nfolders = {json.dumps([str(folder)])}")

    assert {name: codes(model) for name, model in (await machine.listed()).items()} == {
        "My-Model-v2-.Q4_0:latest": [],
        "big:latest": [],
        "a/same:latest": [],
        "b/same:latest": [],
        "broken:latest": ["model_damaged"],
    }
    assert len((await machine.find("BIG", CLIENT)).files) == 3
    assert "half-00003-of-00003.gguf" in (await machine.find("half")).problems[0].message


async def test_a_projector_in_a_folder_goes_with_its_own_model(machine, tmp_path):
    folder = tmp_path / "models"
    for name in ("alone/gemma-Q4_0", "alone/gemma-Q8_0", "mixed/llava-7b-Q4_K_M", "mixed/coder-Q4_K_M"):
        write_gguf(folder / f"{name}.gguf")
    write_projector(folder / "alone" / "mmproj-model-f16.gguf")
    write_projector(folder / "mixed" / "mmproj-llava-7b-f16.gguf")
    machine.configure(f"[plugins.library]\nfolders = {json.dumps([str(folder)])}")
    seeing = {name for name, model in (await machine.listed()).items() if model.projector}
    assert seeing == {"gemma-Q4_0:latest", "gemma-Q8_0:latest", "llava-7b-Q4_K_M:latest"}


async def test_one_bad_link_or_name_hides_no_other_model(machine, tmp_path):
    folder = tmp_path / "models"
    await machine.create("stored", f"FROM {write_gguf(folder / 'sound.gguf')}")
    for looping in (folder / "loop.gguf", next(machine.store.glob("manifests/*/*/stored")) / "loop"):
        looping.symlink_to(looping)
    shutil.copy(folder / "sound.gguf", folder / os.fsdecode(b"caf\xe9.gguf"))
    machine.configure(f"[plugins.library]\nfolders = {json.dumps([str(folder)])}")
    listed = await machine.listed()
    assert {name: codes(model) for name, model in listed.items()} == {
        "stored:latest": [],
        "sound:latest": [],
        "caf:latest": ["model_missing"],
    }
    assert b"not valid UTF-8" in msgspec.json.encode(
        Card.of(listed["caf:latest"], StoreReader(machine.store))
    )


async def test_a_change_in_a_folder_shows_in_the_next_listing(machine, file):
    machine.configure(f"[plugins.library]\nfolders = {json.dumps([str(file.parent)])}")
    before = await machine.find("m")
    write_gguf(file, seed=9)
    assert (await machine.find("m")).digest != before.digest
    projector = write_projector(file.with_name("mmproj.gguf"))
    assert (await machine.listed())["m:latest"].projector == str(projector)


@pytest.mark.parametrize("mishap", ["unmounted", "renamed"])
async def test_a_manifest_that_cannot_be_listed_keeps_its_blobs(machine, registry, small, file, mishap):
    await machine.pull(reference := registry.publish("m:latest", ("model", small)))
    for blob in machine.store.glob("blobs/*"):
        os.utime(blob, (0, 0))
    (folder,) = machine.store.glob("manifests/*/library/m")
    away = folder.rename(machine.home / "away" if mishap == "unmounted" else folder.with_name("m (old)"))
    if mishap == "unmounted":
        folder.symlink_to(machine.home / "nowhere")
    await machine.create("other", f"FROM {file}")
    folder.unlink(missing_ok=True)
    away.rename(folder)
    assert content(await machine.find(reference)) == small


async def test_a_model_made_from_a_link_to_a_blob_keeps_that_blob(machine, registry, small, tmp_path):
    await machine.pull(reference := registry.publish("m:latest", ("model", small)))
    (tmp_path / "link.gguf").symlink_to((await machine.find(reference)).files[0])
    await machine.create("mine", "FROM ./link.gguf")
    await machine.remove(reference)
    assert content(await machine.find("mine")) == small


async def test_a_model_outlives_a_folder_that_its_path_passed_through(machine, file, tmp_path):
    (tmp_path / "brief").mkdir()
    await machine.create("mine", "FROM ./brief/../disk/m.gguf")
    (tmp_path / "brief").rmdir()
    assert codes(await machine.find("mine")) == []


def test_list_names_a_folder_that_it_cannot_read(tmp_path):
    config = '[plugins.library]\nfolders = ["mistyped"]\nollama_stores = []'
    assert "mistyped cannot be listed" in run_cli("list", home=tmp_path, config=config).stderr
