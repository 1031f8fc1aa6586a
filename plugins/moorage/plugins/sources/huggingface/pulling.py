"""Pulls a repository into the store: its GGUF if it has one, or else an import of its checkpoint."""

import asyncio
from typing import Any

import msgspec
from msgspec import structs

from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.huggingface.hub import Repository
from moorage.plugins.sources.huggingface.importing import import_repository, no_model
from moorage.plugins.sources.huggingface.variants import choose, is_draft_head, projector, variants
from moorage.plugins.sources.remote_headers import check_loadable, fetch_header
from moorage.plugins.sources.translation.copies import origin_of, stored_translated
from moorage.sdk import BadRequestError, Host, Model, Progress, Report
from moorage.sdk.download import Remote, SourceError, fetch_blobs
from moorage.sdk.store import Name, Store, Workspace, read_options


async def pull(host: Host, name: Name, report: Report) -> None:
    report(Progress(status="pulling manifest"))
    async with (
        Repository.open(host.config, name, report) as repository,
        Store(host.config).workspace() as work,
    ):
        if variants(repository.files):
            await _pull_gguf(host, repository, work, report)
        else:
            await import_repository(host, repository, work, report)


async def gguf_files(repository: Repository) -> tuple[list[Remote], Remote | None]:
    """The shards and the projector that the tag means."""
    choices = variants(repository.files)
    while choices:
        chosen = choose(repository.name, choices)
        remotes = [await repository.remote(path) for path in chosen.files]
        if not (
            chosen.may_be_draft_head and is_draft_head((await fetch_header(repository.client, remotes[0]))[0])
        ):
            sight = projector(repository.files, chosen.files[0])
            return remotes, await repository.remote(sight) if sight else None
        choices.remove(chosen)
    raise no_model(repository)


async def _pull_gguf(host: Host, repository: Repository, work: Workspace, report: Report) -> None:
    """Of files in Ollama's own layout, which people do upload, only the translation is kept."""
    store, name = work.store, repository.name
    shards, sight = await gguf_files(repository)
    remotes = [*shards, sight] if sight else shards
    origin = origin_of([remote.digest for remote in remotes])
    if (model := await asyncio.to_thread(work.made_from, origin)) is None:
        spare = await check_loadable(host, repository.client, store, name, shards[0])
        await fetch_blobs(repository.client, work, remotes, report, spare=spare)
        files = [store.blob(shard.digest) for shard in shards]
        seeing = store.blob(sight.digest) if sight else None
        fetched = await asyncio.to_thread(describe, str(name), files, projector=seeing, home=store.home)
        model = await stored_translated(host, work, fetched, report)
        origin = "" if model == fetched else origin
    for problem in model.problems:
        if problem.severity == "fault":
            raise BadRequestError(problem.message, problem.remedy)
        report(Progress(status=f"warning: {problem.message} {problem.remedy}"))
    model = await _with_extras(repository, model, report)
    report(Progress(status="writing manifest"))
    await asyncio.to_thread(work.save, name, model, origin)
    await asyncio.to_thread(work.discard, [remote.digest for remote in remotes])


async def _with_extras(repository: Repository, model: Model, report: Report) -> Model:
    """A GGUF repository may set these three for Ollama, each in a file of that name."""
    present = [path for path in ("template", "system", "params") if path in repository.files]
    texts = {path: (await repository.read(path)).decode("utf-8-sig", "replace") for path in present}
    try:
        options, unused = read_options(msgspec.json.decode(texts.get("params", "{}"), type=dict[str, Any]))
    except msgspec.DecodeError as error:
        cause = f"The params file of {repository.title} is not a JSON object: {error}."
        raise SourceError(cause, "Tell its publisher, or download the GGUF by hand.") from error
    for parameter, why in unused.items():
        report(Progress(status=f'warning: the parameter "{parameter}" is not used: {why}'))
    return structs.replace(
        model, template=texts.get("template", model.template), system=texts.get("system", ""), options=options
    )
