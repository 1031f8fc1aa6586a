"""From a checkpoint to blobs, by way of `convert_hf_to_gguf.py`."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from moorage.plugins.sources.convert.architectures import UnsupportedError
from moorage.plugins.sources.convert.checkpoint import Checkpoint
from moorage.plugins.sources.convert.external.packages import python_command
from moorage.plugins.sources.convert.external.process import run
from moorage.plugins.sources.convert.jobs import PRECISIONS, as_blob, quantize
from moorage.plugins.sources.convert.prompts import describe_prompts
from moorage.plugins.sources.convert.tokenizer_files import end_tokens
from moorage.plugins.sources.servable import check_classes
from moorage.sdk import Config, Host, MoorageError, Progress, Report
from moorage.sdk.config import StoreSettings
from moorage.sdk.packages import engine_source
from moorage.sdk.store import DiskError, Workspace

_DATA = re.compile(
    r"([0-9]+_\w+/)?(?!consolidated|adapter)\w[\w.-]*\.(safetensors|json|jinja|model|tiktoken)|(merges|vocab)\.txt"
)
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_TOKEN": "", "TQDM_DISABLE": "1"}


class Converter(NamedTuple):
    source: Path
    has_projector: bool


def is_data(name: str) -> bool:
    """Whether the converter is shown the file with this path. Code and pickles never are."""
    return bool(_DATA.fullmatch(name))


def usual_quantization(checkpoint: Checkpoint) -> str:
    return "F16" if "modules.json" in checkpoint.files else "Q8_0"  # embedders are small, and sensitive


async def converter_for(
    config: Config, checkpoint: Checkpoint, refusal: MoorageError, report: Report
) -> Converter:
    """Needs only config.json, and installs nothing. `refusal` is the built-in converter's."""
    fields = _json(checkpoint, "config.json")
    check_classes(checkpoint.name, _architectures(fields))
    if not StoreSettings.of(config).use_converter:
        raise refusal
    source = await engine_source(StoreSettings.of(config), report)
    index = await asyncio.to_thread((source / "conversion/__init__.py").read_text, "utf-8")
    text, _, vision = index.partition("MMPROJ_MODEL_MAP")
    names = [*_architectures(fields), *(name for part in fields.values() for name in _architectures(part))]
    if not any(f'"{name}":' in text for name in (*names, fields.get("model_type"))):
        named = (names or [fields.get("model_type")])[0]
        raise UnsupportedError(
            f"{checkpoint.name} cannot be imported: llama.cpp does not know the architecture {named!s:.99}.",
            "Use another model. If a -GGUF repository of it exists, it needs a newer Moorage.",
        )
    sees = any(re.search("vision|visual", key) for key in fields)
    return Converter(source, sees and any(f'"{name}":' in vision for name in names))


async def check(
    host: Host, work: Workspace, converter: Converter, hollow: Checkpoint | None, report: Report
) -> None:
    """Before any weights are downloaded, install the converter and try it on the tokenizer of `hollow`."""
    if hollow is None:
        await python_command(StoreSettings.of(host.config), converter.source, report)
    else:
        write = await _writer(host, work, converter, hollow, report)
        await write("checking the tokenizer with llama.cpp's converter", "f16", "--vocab-only")


async def convert(
    host: Host,
    work: Workspace,
    converter: Converter,
    checkpoint: Checkpoint,
    quantization: str,
    report: Report,
) -> tuple[Path, Path | None]:
    """Give the blobs of the weights and the projector."""
    write = await _writer(host, work, converter, checkpoint, report)
    is_direct = quantization in (*PRECISIONS, "Q8_0")
    dense = (
        ["--sentence-transformers-dense-modules"]
        if any("_Dense/" in name for name in checkpoint.files)
        else []
    )
    made = await write(
        "converting with llama.cpp's converter", quantization.lower() if is_direct else "auto", *dense
    )
    weights = await (as_blob(work, made) if is_direct else quantize(host, work, made, quantization, report))
    if not converter.has_projector:
        return weights, None
    try:
        return weights, await as_blob(work, await write("converting the projector", "f16", "--mmproj"))
    except UnsupportedError as error:
        report(Progress(status=f"warning: The model will run as text only. {error.cause}"))
        return weights, None


async def _writer(
    host: Host, work: Workspace, converter: Converter, checkpoint: Checkpoint, report: Report
) -> Callable[..., Awaitable[Path]]:
    """A function that runs the converter on the checkpoint, and gives the file that it wrote."""
    python = await python_command(StoreSettings.of(host.config), converter.source, report)
    folder = await asyncio.to_thread(_stage, checkpoint, work.scratch() / "model")
    added = folder.with_name("added.json")
    await asyncio.to_thread(added.write_text, json.dumps(describe_prompts(checkpoint)))
    script = [*python, str(Path(__file__).with_name("script.py")), str(converter.source), str(folder)]

    async def write(status: str, precision: str, *options: str) -> Path:
        report(Progress(status=status))
        target = folder.with_name(f"{work.scratch().name}.gguf")
        arguments = [f"--outfile={target}", f"--outtype={precision}", f"--model-name={checkpoint.name}"]
        variables = _OFFLINE | {
            "HF_HOME": str(folder.with_name("empty")),
            "END_TOKENS": " ".join(map(str, end_tokens(checkpoint))),
            "ADDED_METADATA": str(added),
            "HF_HUB_CACHE": str(folder.with_name("empty")),
        }
        if fault := await run([*script, *arguments, *options], variables):
            cause = f"llama.cpp's converter failed on {checkpoint.name}: {fault.replace(str(folder), '.')}."
            if "OSError" in fault and re.search("space|quota|too large|written", fault):
                raise DiskError(cause, "Free some space and try again.")
            raise UnsupportedError(
                cause, "Pull a GGUF repository of it instead: its name often ends in -GGUF."
            )
        return target

    return write


def _architectures(fields: object) -> list[object]:
    names = fields.get("architectures") if isinstance(fields, dict) else None
    return names if isinstance(names, list) else []


def _stage(checkpoint: Checkpoint, folder: Path) -> Path:
    """The converter trusts the code that a model's settings name, so those that name any lose it."""
    for name, path in checkpoint.files.items():
        if not is_data(name):
            continue
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("config.json"):
            target.write_text(json.dumps(_json(checkpoint, name)))
        else:
            try:
                target.hardlink_to(Path(path).resolve())
            except OSError:
                target.symlink_to(Path(path).resolve())
    if (index := "model.safetensors.index.json") in checkpoint.files:
        shards = checkpoint.decode(index, dict[str, Any]).get("weight_map") or {}
        if missing := sorted(set(map(str, shards.values())) - checkpoint.files.keys()):
            raise checkpoint.damaged(missing[0], "there is no such file")
    return folder


def _json(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """As Python reads it, since makers write `Infinity`."""

    def without_code(fields: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in fields.items() if key != "auto_map"}

    try:
        return dict(json.loads(checkpoint.read(name), object_hook=without_code))
    except (ValueError, TypeError, RecursionError) as error:
        raise checkpoint.damaged(name, str(error)) from error
