"""From files to a `Model`."""

import hashlib
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec import structs

from moorage.sdk import Capability, Model, ModelDetails, MoorageError, NotFoundError, OverloadedError, Problem
from moorage.sdk.gguf._header import DamagedError, unreadable
from moorage.sdk.gguf._summary import Summary, summarize, template_capabilities


def describe(
    name: str,
    files: Sequence[Path],
    *,
    projector: Path | None = None,
    template: str | None = None,
    home: str | None = None,
) -> Model:
    """The model whose weights are `files`, each shard in order.

    Raises `NotFoundError` for a file that is missing, and `DamagedError` for one that is unsound, is no
    model, or lacks its fellow shards. A bad projector is only left out. `home` is as for `summarize`.
    """
    notices = []
    try:
        _check_projector(projector, home)
    except MoorageError as error:
        projector, notices = None, [without_projector(error)]
    everything = [*files, projector] if projector else list(files)
    summaries = [_summarize(path, home) for path in everything]
    shards = summaries[: len(files)]
    _check_whole(files, shards)
    stats = [path.stat() for path in everything]
    details = structs.replace(
        shards[0].details,
        parameters=sum(shard.details.parameters for shard in shards),
        capabilities=_capabilities(shards[0].details, template, sees=projector is not None),
    )
    return Model(
        name=name,
        files=tuple(map(str, files)),
        digest=hashlib.sha256("".join(summary.fingerprint for summary in summaries).encode()).hexdigest(),
        size_bytes=sum(stat.st_size for stat in stats),
        modified=datetime.fromtimestamp(max(stat.st_mtime for stat in stats), UTC),
        details=details,
        projector=str(projector) if projector else None,
        template=template,
        problems=tuple(notices),
    )


def unusable(name: str, path: Path, error: MoorageError | OSError) -> Model:
    """Stands in the list for the model at `path` that could not be described, and says why."""
    if isinstance(error, OSError):
        error = unreadable(error.filename or path, error)
    if isinstance(error, OverloadedError):  # no fault of the model, so it must not be remembered as one
        raise error
    try:
        stat = path.stat()
        size, modified = stat.st_size, stat.st_mtime
    except OSError:
        size, modified = 0, 0
    code = "model_damaged" if isinstance(error, DamagedError) else "model_missing"
    return Model(
        name=name,
        files=(_as_text(str(path)),),
        digest=hashlib.sha256(os.fsencode(path)).hexdigest(),
        size_bytes=size,
        modified=datetime.fromtimestamp(modified, UTC),
        details=ModelDetails(format="gguf"),
        problems=(Problem(code=code, message=_as_text(error.cause), remedy=error.remedy),),
    )


def without_projector(error: MoorageError) -> Problem:
    return Problem(
        code="vision_unavailable",
        message=f"The model runs as text only. {_as_text(error.cause)}",
        remedy=error.remedy,
        severity="notice",
    )


def _summarize(path: Path, home: str | None) -> Summary:
    if (shown := _as_text(str(path))) != str(path):  # it could be told to no child and no client
        raise NotFoundError(f"The path {shown} is not valid UTF-8.", "Rename the file or its folder.")
    return summarize(path, home)


def _check_projector(path: Path | None, home: str | None) -> None:
    if path and _summarize(path, home).role != "projector":
        raise DamagedError(f"{path} is not a projector.", "Use the mmproj file that came with the model.")


def _as_text(text: str) -> str:
    """With `?` for each byte of a file's name that is no character."""
    return text.encode(errors="replace").decode()


def _check_whole(files: Sequence[Path], shards: Sequence[Summary]) -> None:
    if shards[0].role != "model":
        raise DamagedError(
            f"{files[0]} is a model's {shards[0].role}, not a model.", "Name the model that it belongs to."
        )
    for number, (path, shard) in enumerate(zip(files, shards, strict=True), 1):
        if (shard.shard, shard.shards) != (number, len(files)):
            raise DamagedError(
                f"{path} is shard {shard.shard} of {shard.shards}, not {number} of {len(files)}.",
                "Keep every shard in one folder, named as in `m-00001-of-00003.gguf`.",
            )


def _capabilities(details: ModelDetails, template: str | None, *, sees: bool) -> tuple[Capability, ...]:
    if "completion" not in details.capabilities:
        return details.capabilities
    vision: list[Capability] = ["vision"] if sees else []
    return tuple(dict.fromkeys([*details.capabilities, *template_capabilities(template or ""), *vision]))
