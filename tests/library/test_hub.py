"""Pulls from a hub on loopback, and Hugging Face's cache."""

import asyncio
import re
import shutil
from collections import Counter
from pathlib import Path

import huggingface_hub
import pytest

from moorage.plugins.sources.convert import UnsupportedError
from moorage.plugins.sources.huggingface.variants import choose, projector, variants
from moorage.sdk import BadRequestError, ForbiddenError, NotFoundError
from moorage.sdk.download import SourceError
from moorage.sdk.gguf import read_header
from moorage.sdk.store import Name
from tests.library.listings import read_listings
from tests.library.machine import CLIENT
from tests.library.samples import (
    content,
    files_in,
    snapshot,
    write_checkpoint,
    write_gguf,
    write_projector,
    write_shards,
)
from tests.library.sources import Reply

FILES = [
    "README.md",
    "Qwen3-8B-BF16.gguf",
    "Qwen3-8B-Q4_K_M.gguf",
    "Qwen3-8B-Q2_K.gguf",
    "Qwen3-8B-Q2_K_L.gguf",
    "Qwen3-8B-UD-Q4_K_XL.gguf",
    "Qwen3-8B-IQ4_XS.gguf",
    "qwen3-8b.fp16.gguf",
    "Q8_0/Qwen3-8B-Q8_0-00001-of-00002.gguf",
    "Q8_0/Qwen3-8B-Q8_0-00002-of-00002.gguf",
    "base-Q6_K.gguf",
    "chat-Q6_K.gguf",
    "mmproj-F32.gguf",
    "mmproj-F16.gguf",
    "Qwen3-8B-imatrix.gguf",
]


def chosen(tag):
    return list(choose(Name("hf.co", "o", "r", tag), variants(FILES)).files)


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("latest", ["Qwen3-8B-Q4_K_M.gguf"]),
        ("q2_k", ["Qwen3-8B-Q2_K.gguf"]),
        ("F16", ["qwen3-8b.fp16.gguf"]),
        ("BF16", ["Qwen3-8B-BF16.gguf"]),
        ("Q4_K_XL", ["Qwen3-8B-UD-Q4_K_XL.gguf"]),
        ("UD-Q4_K_XL", ["Qwen3-8B-UD-Q4_K_XL.gguf"]),
        ("Qwen3-8B-IQ4_XS.gguf", ["Qwen3-8B-IQ4_XS.gguf"]),
        ("chat-Q6_K", ["chat-Q6_K.gguf"]),
        ("Q8_0", FILES[8:10]),
    ],
)
def test_a_tag_chooses_its_files(tag, files):
    assert chosen(tag) == files


@pytest.mark.parametrize(
    ("tag", "complaint"), [("Q5_0", "has no Q5_0.*Q4_K_M"), ("Q6_K", "more than one.*base-Q6_K, chat-Q6_K.$")]
)
def test_a_tag_that_chooses_nothing_lists_the_choices(tag, complaint):
    with pytest.raises(NotFoundError, match=complaint):
        chosen(tag)


def test_the_projector_is_the_usual_one():
    assert (projector(FILES), projector(FILES[:3])) == ("mmproj-F16.gguf", None)


async def test_shards_projector_and_extras_become_one_model(machine, hub, tmp_path):
    shards = write_shards(tmp_path / "repo" / "Q8_0", "m-Q8_0")
    sight = write_projector(tmp_path / "repo" / "mmproj-F16.gguf")
    extras = {"system": b"Be brief.", "params": b'{"top_k": 7}', "template": b"{{ .Prompt }}"}
    hub.publish("Owner/Repo", files_in(tmp_path / "repo") | extras)
    await machine.pull("https://huggingface.co/Owner/Repo:Q8_0", CLIENT)
    model = await machine.find("hf.co/owner/repo:q8_0")
    assert model.name == "hf.co/Owner/Repo:Q8_0"
    assert list(map(Path.read_bytes, map(Path, (*model.files, model.projector)))) == [
        path.read_bytes() for path in (*shards, sight)
    ]
    assert (model.system, model.options.top_k, model.template) == ("Be brief.", 7, "{{ .Prompt }}")
    assert "vision" in model.details.capabilities


async def test_a_missing_shard_is_named_before_any_is_fetched(machine, hub, cdn, tmp_path):
    write_shards(tmp_path / "repo")[1].unlink()
    with pytest.raises(NotFoundError, match=r"m-00002-of-00003\.gguf"):
        await machine.pull(hub.publish("o/r", files_in(tmp_path / "repo")))
    assert cdn.requests == []


async def test_a_gated_repository_needs_a_token_which_stays_with_the_hub(
    machine, hub, cdn, small, monkeypatch
):
    reference, hub.token = hub.publish("o/r", {"m.gguf": small}), "hf_secret"
    with pytest.raises(ForbiddenError, match=r"gated.*HF_TOKEN"):
        await machine.pull(reference)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    await machine.pull(reference)
    assert cdn.requests
    assert not any("authorization" in seen.headers for seen in cdn.requests)


async def test_what_is_not_a_model_is_refused_clearly(machine, hub):
    with pytest.raises(NotFoundError, match="was not found"):
        await machine.pull("hf.co/o/absent")
    with pytest.raises(NotFoundError, match="no GGUF file"):
        await machine.pull(hub.publish("o/r", {"README.md": b"", "pytorch_model.bin": b"x"}))
    hub.fault = lambda seen, reply: Reply(200, b"<html>Sign in to this network</html>")
    with pytest.raises(SourceError, match="captive portal"):
        await machine.pull("hf.co/o/r")


async def test_a_hub_that_is_busy_or_drops_the_line_is_asked_again(machine, hub, small):
    faults = [Reply(429), Reply(200, b"[1, 2]", stop_at=2), Reply(503)]
    hub.fault = lambda seen, reply: faults.pop() if faults else reply
    await machine.pull(hub.publish("o/r", {"m.gguf": small}))
    assert list(await machine.listed()) == ["hf.co/o/r:latest"]


@pytest.mark.parametrize("damaged", ["config.json", "weights"])
async def test_a_file_with_the_wrong_hash_is_refused(machine, hub, cdn, tmp_path, damaged):
    def spoil(seen, reply):
        is_chosen = len(reply.body) > 8192 if damaged == "weights" else seen.path.endswith(damaged)
        return Reply(reply.status, reply.body[:-1] + b" ", reply.headers) if is_chosen else reply

    (cdn if damaged == "weights" else hub).fault = spoil
    with pytest.raises(SourceError, match="arrived damaged"):
        await machine.pull(hub.publish("o/r", files_in(write_checkpoint(tmp_path / "repo"))))
    assert await machine.listed() == {}


async def test_a_checkpoint_is_imported_once_and_only_its_gguf_is_kept(machine, hub, cdn, tmp_path):
    reference = hub.publish("o/r", files_in(write_checkpoint(tmp_path / "repo")))
    async with machine.host:
        outline = await machine.preview(reference, tmp_path / "preview")
        assert cdn.sent < 4096
        await machine.pull(reference)
    model, fetched = await machine.find(reference), len(cdn.requests)
    assert (model.details.quantization, len(machine.blobs())) == ("Q8_0", 2)
    planned, made = (
        {t.name: (t.shape, t.type) for t in read_header(m.files[0]).tensors} for m in (outline, model)
    )
    assert planned == made

    await machine.pull(f"{reference}:q8_0")
    assert (await machine.find(f"{reference}:Q8_0")).files == model.files
    assert len(cdn.requests) == fetched


async def test_what_cannot_be_imported_is_refused_before_its_weights(machine, hub, cdn, tmp_path):
    other = write_checkpoint(tmp_path / "other", architectures=["NovelLMHeadModel"], model_type="novel")
    with pytest.raises(UnsupportedError, match=r"NovelLMHeadModel.*-GGUF"):
        await machine.pull(hub.publish("o/other", files_in(other)))
    with pytest.raises(BadRequestError, match="Q4_K_M"):
        await machine.pull(hub.publish("o/r", files_in(write_checkpoint(tmp_path / "repo"))) + ":Q9")
    assert cdn.requests == []


async def test_the_hubs_own_cache_is_served_in_place_and_saves_a_download(machine, hub, cdn, small, tmp_path):
    other = write_gguf(tmp_path / "other.gguf").read_bytes()
    reference = hub.publish("o/r", {"m-Q4_K_M.gguf": small, "m-Q8_0.gguf": other})
    cache = tmp_path / "hub-cache"
    await asyncio.to_thread(
        huggingface_hub.hf_hub_download, "o/r", "m-Q4_K_M.gguf", cache_dir=cache, endpoint=hub.url
    )
    before, fetched = snapshot(cache), len(cdn.requests)

    assert list(await machine.listed()) == ["hf.co/o/r:Q4_K_M"]
    assert Path((await machine.find(reference)).files[0]).is_relative_to(cache)
    with pytest.raises(NotFoundError):
        await machine.find(f"{reference}:Q8_0")
    with pytest.raises(ForbiddenError, match="in place"):
        await machine.remove(reference)

    await machine.pull(f"{reference}:Q4_K_M")
    assert (len(cdn.requests), snapshot(cache)) == (fetched, before)
    shutil.rmtree(cache)
    assert content(await machine.find(f"{reference}:Q4_K_M")) == small


@pytest.mark.parametrize(
    ("page", "tag"),
    [
        ("/", "latest"),
        ("/tree/main", "latest"),
        ("/blob/main/m-Q8_0.gguf", "m-Q8_0"),
        ("/resolve/main/m-Q8_0.gguf?download=true", "m-Q8_0"),
    ],
)
async def test_an_address_from_a_browser_can_be_pulled(machine, hub, small, page, tag):
    hub.publish("owner/repo", {"m-Q8_0.gguf": small})
    await machine.pull(address := f"https://huggingface.co/owner/repo{page}")
    assert (await machine.find(address)).name == f"hf.co/owner/repo:{tag}"


@pytest.mark.parametrize("reference", ["hf.co/repo", "https://huggingface.co/owner/repo/blob/v2/m.gguf"])
async def test_a_reference_to_no_repository_is_told_how_to_name_one(machine, hub, reference):
    with pytest.raises(NotFoundError, match="OWNER/REPO"):
        await machine.pull(reference)
    assert hub.requests == []


async def test_the_hubs_rate_limit_is_waited_for_and_explained(machine, hub, small, monkeypatch):
    reference, waits, sleep = hub.publish("o/r", {"m.gguf": small}), [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    limited = Reply(429, headers={"RateLimit": '"pages";r=9;t=200, "api";r=0;t=30'})
    hub.fault = lambda seen, reply: reply if waits else limited
    said = [step.status for step in await machine.pull(reference) if "429" in step.status]
    assert waits[0] == 30
    assert len(said) == 1 and "30 s" in said[0] and "HF_TOKEN" in said[0]
    hub.fault = lambda *_: limited
    with pytest.raises(SourceError, match=r"429.*Set HF_TOKEN"):
        await machine.pull(reference)


async def test_an_mtp_head_is_told_from_a_model_that_has_one_by_its_header(machine, hub, tmp_path):
    head = ["blk.4.nextn.enorm.weight"]
    files = {
        "m-MTP-Q4_K_M.gguf": write_gguf(tmp_path / "head.gguf", tensors=head).read_bytes(),
        "m-MTP-Q8_0.gguf": write_gguf(
            tmp_path / "m.gguf", tensors=["blk.0.attn_q.weight", *head]
        ).read_bytes(),
    }
    await machine.pull(reference := hub.publish("o/r", files))
    assert content(await machine.find(reference)) == files.pop("m-MTP-Q8_0.gguf")
    for alone in (files, {"dflash-m-Q8_0.gguf": b""}):
        with pytest.raises(NotFoundError, match="draft heads"):
            await machine.pull(hub.publish("o/head", alone))


def test_real_listings_resolve_as_llama_cpp_resolves_them_or_differ_on_purpose(engine_source):
    outcomes = Counter()
    for repository, files, plans in (listings := read_listings(engine_source)):
        found = variants(files)
        heads = {head for plan in plans for head in plan[4:]}
        assert heads.isdisjoint(variant.files[0] for variant in found)
        for tag, theirs, shards, their_projector, *_ in plans:
            name = Name("hf.co", *repository.split("/"), tag or "latest")
            outcomes[compare(name, found, theirs, shards)] += 1
            assert projector(files, theirs) or not their_projector
    assert len(listings) == 172
    assert outcomes == {
        "the same": 584,
        "another default": 34,
        "several models have the tag": 13,
        "the plain file of several": 11,
        "theirs is a draft head": 11,
    }


def compare(name, found, theirs, shards):
    by_file = {variant.files[0]: variant for variant in found}
    if theirs and theirs not in by_file:
        assert re.search(r"(?i)dflash|dspark|^mtp/", theirs)
        return "theirs is a draft head"
    try:
        ours = choose(name, found).files if found else ("",)
    except NotFoundError as error:
        if "more than one" in error.cause:
            return "several models have the tag"
        ours = ("",)
    if ours[0] == theirs:
        assert not theirs or len(ours) == shards
        return "the same"
    if name.tag == "latest":
        return "another default"
    assert by_file[ours[0]].words < by_file[theirs].words
    return "the plain file of several"
