"""Conversions, as the server asks for them and as a child process runs them."""

import asyncio
from pathlib import Path

from msgspec import Struct

from moorage.plugins.sources.convert.checkpoint import Checkpoint
from moorage.sdk import Backend, BadRequestError, Host, MoorageError, Probe, Progress, Report
from moorage.sdk.store import DiskError, Workspace, hash_file

VERSION = 3
"""Raise it when the same checkpoint would be imported differently, so that a pull makes the model again."""

PRECISIONS = ("F16", "BF16", "F32")
_QUANTIZED = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_0", "Q3_K_M", "Q2_K")


class _Import(Struct):
    checkpoint: Checkpoint
    target: str
    precision: str
    with_weights: bool


class _Quantize(Struct):
    source: str
    target: str
    quantization: str
    backend: Backend


def check_quantization(name: str) -> str:
    """The usual spelling of a quantisation that Moorage can make."""
    if name.upper() not in (*PRECISIONS, *_QUANTIZED):
        choices = ", ".join((*_QUANTIZED, *PRECISIONS))
        raise BadRequestError(
            f"Moorage cannot make the quantisation {name!r:.40}.", f"Choose from {choices}."
        )
    return name.upper()


def room_for(checkpoint_bytes: int, quantization: str) -> int:
    """The most disk that importing a 16-bit checkpoint takes, beyond the checkpoint itself."""
    return int(checkpoint_bytes * {"F16": 1, "BF16": 1, "F32": 2}.get(quantization, 1.55))


async def import_checkpoint(
    host: Host, work: Workspace, checkpoint: Checkpoint, quantization: str, report: Report
) -> Path:
    """Make a GGUF blob of the checkpoint. It is quantised by the engine, from a file at 16 bits."""
    precision = quantization if quantization in PRECISIONS else "F16"
    converted = work.scratch()
    await host.in_child(_import, _Import(checkpoint, str(converted), precision, True), on_progress=report)
    if precision == quantization:
        return await as_blob(work, converted)
    blob = await quantize(host, work, converted, quantization, report)
    converted.unlink()
    return blob


async def outline_checkpoint(host: Host, checkpoint: Checkpoint, quantization: str, target: Path) -> None:
    """Write the header that an import would have, and no weights. The checkpoint needs only its headers."""
    if quantization not in (*PRECISIONS, "Q8_0"):
        raise BadRequestError(
            f"{checkpoint.name} has no GGUF, and its size as {quantization} is known only once it is made.",
            "Plan it as :Q8_0, which is larger, or plan a GGUF repository of it.",
        )
    await host.in_child(_import, _Import(checkpoint, str(target), quantization, False), seconds=120)


async def quantize(host: Host, work: Workspace, source: Path, quantization: str, report: Report) -> Path:
    """Make a blob of the GGUF `source`, quantised."""
    report(Progress(status=f"quantising to {quantization}"))
    inventory = await host.inventory()
    proved = {name for device in inventory.devices for name in device.backends}
    backends = [backend for backend in inventory.backends if backend.kind == "cpu" and backend.name in proved]
    target = work.scratch()
    for backend in backends:
        if await host.in_child(_quantize, _Quantize(str(source), str(target), quantization, backend)):
            return await as_blob(work, target)
    remedy = "Run `moorage doctor` to see why, or ask for F16, which needs no engine."
    raise MoorageError(f"There is no working CPU backend that can quantise to {quantization}.", remedy)


async def as_blob(work: Workspace, path: Path) -> Path:
    return await asyncio.to_thread(work.move_in, path, await hash_file(path))


def _import(probe: Probe, job: _Import) -> None:
    from moorage.plugins.sources.convert.writer import write_gguf

    def on_written(completed: int, total: int) -> None:
        probe.report(Progress(status="converting to GGUF", completed=completed, total=total))

    try:
        write_gguf(job.checkpoint, Path(job.target), job.precision, on_written if job.with_weights else None)
    except OSError as error:
        cause = f"Cannot convert {job.checkpoint.name}: {error.strerror or error}."
        raise DiskError(cause, "Check the disk's free space, and try again.") from error


def _quantize(probe: Probe, job: _Quantize) -> bool:
    return probe.open_engine(job.backend).quantize(job.source, job.target, job.quantization)
