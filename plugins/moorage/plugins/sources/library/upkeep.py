"""Making, copying and removing the store's models. Converters are imported on use, to keep `list` quick."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from msgspec import structs

from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.library.model_spec import ModelSpec
from moorage.plugins.sources.translation.copies import copy_bytes, free_copies, stored_translated
from moorage.plugins.sources.translation.renderers import template_for
from moorage.sdk import (
    BadRequestError,
    Caller,
    ForbiddenError,
    Host,
    Model,
    NotFoundError,
    Progress,
    Report,
    format_bytes,
)
from moorage.sdk.config import StoreSettings
from moorage.sdk.gguf import summarize
from moorage.sdk.store import HUB_HOST, Name, Store, Workspace


async def create(host: Host, caller: Caller, name: Name, spec: ModelSpec, report: Report) -> None:
    from moorage.plugins.sources import convert
    from moorage.plugins.sources.convert import adapters

    quantization = spec.quantization and convert.check_quantization(spec.quantization)
    if spec.template:
        await host.check_template(spec.template)
    for warning in (*spec.warnings, *_shadowed(host, name)):
        report(Progress(status=f"warning: {warning}"))
    async with Store(host.config).workspace() as work:
        uploads = await asyncio.to_thread(_keep_blobs, work, spec)
        if spec.base is not None:
            model = await _base(host, caller, spec.base, report)
            for warning in _left_behind(host, model):
                report(Progress(status=f"warning: {warning}"))
        elif any(file.endswith(".safetensors") for file in spec.files):
            model = await _imported(host, work, name, spec.files, quantization, report)
        else:
            model = await asyncio.to_thread(_from_files, name, spec.files, host.config.home)
        _check_sound(model)
        for problem in model.problems:
            if problem.code == "vision_unavailable":
                report(Progress(status=f"warning: {problem.message} {problem.remedy}"))
        model = await asyncio.to_thread(_amended, model, spec, host.config.home)
        model = await stored_translated(host, work, model, report)
        if files := await adapters.imported(host, work, model, spec.adapters, report):
            model = await asyncio.to_thread(_with_adapters, model, files, host.config.home)
        if quantization and quantization != model.details.quantization:
            model = await _quantized(host, work, model, quantization, report)
        report(Progress(status="writing manifest"))
        await asyncio.to_thread(work.save, name, model, local=True)
        await asyncio.to_thread(work.discard, uploads)


async def copy(host: Host, caller: Caller, source: str, target: Name) -> list[str]:
    """A copy shares the original's weights where that is safe, and outlives it. Return any warnings."""
    model, store = await host.resolve(source, caller), Store(host.config)
    _check_sound(model)
    name = Name.parse(model.name) if model.settings.source is None else None
    entry = store.locate(name) if name else None
    async with store.workspace() as work:
        if entry:
            await asyncio.to_thread(store.commit, target, store.read_manifest(entry[1]), local=True)
        else:
            await asyncio.to_thread(work.save, target, model, local=True)
    return _left_behind(host, model)


async def remove(host: Host, caller: Caller, reference: str, *, translation: bool = True) -> str:
    """Say what was done. Of a model that is not the store's, only the `translation` can be removed."""
    name, store = Name.parse(reference), Store(host.config)
    if name is not None and await asyncio.to_thread(store.remove, name):
        await asyncio.to_thread(store.release, ())  # a translation of one of its blobs is now an orphan
        return f"Removed {reference}"
    model = await host.resolve(reference, caller)
    cause, remedy = _not_ours(host, model)
    if not (size := await asyncio.to_thread(copy_bytes, store, model)):
        raise ForbiddenError(cause, remedy)
    what = f"the translated copy of {model.name} ({format_bytes(size)})"
    if not translation:
        raise ForbiddenError(cause, f"{remedy} `moorage rm {model.name}` frees {what}.")
    await asyncio.to_thread(free_copies, store, model)
    return f"Removed {what}. {cause} {remedy}"


def _not_ours(host: Host, model: Model) -> tuple[str, str]:
    if model.settings.source is not None or not model.files:
        return f"{model.name} is set up in the config.", "Take its table out of that file."
    path = Path(model.files[0])
    for root in StoreSettings.of(host.config).foreign_stores():
        if path.is_relative_to(root):  # other models may share its blobs
            cause = f"{model.name} is served in place from Ollama's store, {root}, which is never changed."
            return cause, f"To delete it, start Ollama and run `ollama rm {model.name}`."
    cause = f"{model.name} is served in place from {path}, which is not Moorage's to delete."
    if model.name.startswith(f"{HUB_HOST}/"):
        return (
            cause,
            f"To delete the repository, run `hf cache rm model/{model.name.split('/', 1)[1].split(':')[0]}`.",
        )
    return cause, "Remove it with the program that put it there, or by hand."


def _shadowed(host: Host, name: Name) -> list[str]:
    return [
        f'[models.{title}] in the config has this name too, and requests will get "{table.source}".'
        for title, table in host.config.models.items()
        if table.source and (other := Name.parse(title)) and other.same_as(name)
    ]


def _left_behind(host: Host, model: Model) -> list[str]:
    """A model that is made from this one would silently answer otherwise."""
    return [
        f'The new model does not get the `{key}` that the config gives "{model.name}". To keep that, give it '
        f'a table with source = "{model.name}" instead.'
        for key in ("adapters", "template", "options", "pooling", "prompts")
        if getattr(model.settings, key) != getattr(host.config.defaults, key)
    ]


def _keep_blobs(work: Workspace, spec: ModelSpec) -> list[str]:
    files = [*spec.files.values(), *spec.adapters.values(), *spec.draft.values()]
    digests = [file.name.replace("-", ":") for file in files if file.parent == work.store.blobs]
    for digest in digests:
        work.keep(digest)
    return digests


def _check_sound(model: Model) -> None:
    if not model.files:
        cause = f"{model.name} has no files here, so no model can be made from it."
        raise BadRequestError(cause, "Give it another table in the config, with the settings that you want.")
    for problem in model.problems:
        if problem.severity == "fault":
            raise BadRequestError(problem.message, problem.remedy)


async def _base(host: Host, caller: Caller, reference: str, report: Report) -> Model:
    try:
        return await host.resolve(reference, caller)
    except NotFoundError:
        async for progress in host.fetch(reference, caller):
            report(progress)
    return await host.resolve(reference, caller)


async def _imported(
    host: Host,
    work: Workspace,
    name: Name,
    files: Mapping[str, Path],
    quantization: str | None,
    report: Report,
) -> Model:
    from moorage.plugins.sources import convert
    from moorage.plugins.sources.convert.external import converter

    checkpoint = convert.Checkpoint(name.model, {file: str(path) for file, path in files.items()})
    work.store.require_room(
        convert.room_for(sum(path.stat().st_size for path in files.values()), quantization or "Q8_0")
    )
    try:
        usual = convert.architecture_of(checkpoint).quantization
        weights, projector = (
            await convert.import_checkpoint(host, work, checkpoint, quantization or usual, report),
            None,
        )
    except convert.UnsupportedError as refusal:
        found = await converter.converter_for(host.config, checkpoint, refusal, report)
        quantization = quantization or converter.usual_quantization(checkpoint)
        weights, projector = await converter.convert(host, work, found, checkpoint, quantization, report)
    return await asyncio.to_thread(describe, str(name), [weights], projector=projector, home=host.config.home)


def _from_files(name: Name, files: Mapping[str, Path], home: str) -> Model:
    """Each file's header says what it is, whatever it is called."""
    summaries = {path: summarize(path, home) for path in files.values()}
    projectors = [path for path, summary in summaries.items() if summary.role == "projector"]
    shards = sorted(summaries.keys() - projectors, key=lambda path: summaries[path].shard) or projectors
    if len(projectors) > 1 or sum(summaries[path].shard == 1 for path in shards) > 1:
        raise BadRequestError(
            f"These files are more than one model: {', '.join(files)}.",
            "Name one, and at most one projector.",
        )
    total = summaries[shards[0]].shards
    if missing := sorted(set(range(1, min(total, 10**5) + 1)) - {summaries[path].shard for path in shards}):
        raise BadRequestError(f"Shard {missing[0]:05}-of-{total:05} is missing.", "Give every shard.")
    return describe(str(name), shards, projector=next(iter(projectors), None), home=home)


def _amended(model: Model, spec: ModelSpec, home: str) -> Model:
    if len(spec.draft) > 1:
        raise BadRequestError("A draft model must be one GGUF file.", "Convert it, or merge its shards.")
    drafts = [describe(file, [path], home=home).files[0] for file, path in spec.draft.items()]
    template = model.template if spec.template is None else spec.template
    if spec.renderer:  # as in Ollama, it wins over TEMPLATE, which is then a placeholder
        has_own = summarize(Path(model.files[0]), home).has_template
        template = None if has_own else template_for(spec.renderer, model.details)
    return structs.replace(
        model,
        draft=drafts[0] if drafts else model.draft,
        template=template,
        system=model.system if spec.system is None else spec.system,
        license="\n".join(filter(None, [model.license, *spec.licenses])),
        options=spec.options.over(model.options),
        messages=tuple(each.message() for each in spec.messages) or model.messages,
    )


def _with_adapters(model: Model, files: Mapping[str, Path], home: str) -> Model:
    family = model.details.family
    for file, path in files.items():
        if (adapter := summarize(path, home)).role != "adapter":
            raise BadRequestError(
                f"{file} is not a LoRA adapter.", "Name one in GGUF, or a folder that PEFT saved."
            )
        if adapter.details.family != family:
            raise BadRequestError(
                f"{file} is an adapter for {adapter.details.family}, and the model is {family}.",
                "Use the model that it was trained on.",
            )
    return structs.replace(model, adapters=tuple(map(str, files.values())))


async def _quantized(host: Host, work: Workspace, model: Model, quantization: str, report: Report) -> Model:
    from moorage.plugins.sources import convert
    from moorage.plugins.sources.convert.jobs import PRECISIONS

    if model.details.quantization not in PRECISIONS or len(model.files) > 1:
        found = "in shards" if len(model.files) > 1 else model.details.quantization
        raise BadRequestError(
            f"Only one file of F16, BF16 or F32 can be quantised, and this model is {found}.",
            "Start from such a file, or pull the quantisation that you want.",
        )
    work.store.require_room(model.size_bytes * 6 // 10)
    blob = await convert.quantize(host, work, Path(model.files[0]), quantization, report)
    details = structs.replace(model.details, quantization=quantization)
    return structs.replace(model, files=(str(blob),), details=details)
