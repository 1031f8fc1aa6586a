"""`moorage config check` and `moorage config schema`."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, cast

import msgspec
from msgspec import Struct

from moorage.core.config.document import name_key
from moorage.core.config.loading import default_path
from moorage.core.errors import MoorageError, NotFoundError, Problem
from moorage.core.registry import describe
from moorage.core.types.extensions import Command, Invocation
from moorage.core.types.hardware import has_fault
from moorage.core.types.placement import Placement, Plan
from moorage.core.types.settings import Config, ModelSettings
from moorage.core.types.status import Status
from moorage.core.types.units import format_bytes

if TYPE_CHECKING:
    from moorage.core.cli.invocation import CommandLine
    from moorage.core.service import Service


class _Preload(Placement, frozen=True, kw_only=True):
    fits: bool
    backend: str


class _Report(Struct, frozen=True, kw_only=True):
    ok: bool
    path: str | None
    models: tuple[str, ...]
    preloads: dict[str, _Preload]
    problems: tuple[Problem, ...]


async def _check(invocation: Invocation) -> int:
    """The file has been read by now, so what is left is to hold it against this machine."""
    line, config = cast("CommandLine", invocation), invocation.config
    problems = [*line.startup.problems, *line.startup.registry.problems, *_unreadable_secrets(config)]
    plans: dict[str, Plan] = {}
    if config.models:
        async with line.host() as host:
            missing = [problem for name in config.models for problem in await _look_for(name, host, line)]
            if not has_fault(missing) and any(model.preload for model in config.models.values()):
                held, doubts = await _held_by_server(line)
                plans = await host.plan_preloads(held)
                problems += doubts
        problems += [*missing, *_misfits(plans)]
    report = _Report(
        ok=not has_fault(problems),
        path=config.path,
        models=tuple(config.models),
        preloads={
            name: _Preload(**msgspec.structs.asdict(plan.placement), fits=plan.fits, backend=plan.backend)
            for name, plan in plans.items()
        },
        problems=tuple(problems),
    )
    print(json.dumps(msgspec.to_builtins(report), indent=2) if line.args.json else "\n".join(_render(report)))
    return 0 if report.ok else 1


def _unreadable_secrets(config: Config) -> Iterator[Problem]:
    for key in ("api_keys_file", "tls_certificate", "tls_key"):
        path = getattr(config.server, key)
        if path and not os.access(path, os.R_OK):
            yield Problem(
                code="secret_unreadable",
                message=f"server.{key} is {path}, which this user cannot read.",
                remedy="The server will not start unless its own user can.",
                severity="notice",  # as it should be, where only the service may read it
            )


async def _look_for(name: str, host: "Service", invocation: Invocation) -> list[Problem]:
    settings, table = host.config.models[name], f"[{name_key(('models', name))}]"
    try:
        model = await host.resolve(name, invocation.caller)
    except MoorageError as error:
        is_path = error.details.get("is_file") or os.path.isabs(settings.source or "")  # noqa: PTH117
        can_wait = isinstance(error, NotFoundError) and not is_path and not settings.preload  # to be pulled
        severity: Literal["fault", "notice"] = "notice" if can_wait else "fault"
        message = f"{table}: {error.cause}"
        return [Problem(code="model_missing", message=message, remedy=error.remedy, severity=severity)]
    return [*model.problems, *_missing_projector(table, settings)]


def _missing_projector(table: str, settings: ModelSettings) -> Iterator[Problem]:
    if settings.projector and settings.vision and not os.access(settings.projector, os.F_OK):
        message = f"{table}: There is no file {settings.projector}."
        yield Problem(code="model_missing", message=message, remedy="Correct `projector`.")


async def _held_by_server(invocation: Invocation) -> tuple[Counter[str], list[Problem]]:
    """What a running server's models hold. The file is judged as if it were to replace that server's."""
    import httpx

    held: Counter[str] = Counter()
    try:
        async with invocation.server() as client:
            if client is not None:
                reply = (await client.get("/moorage/status")).raise_for_status()
                for model in msgspec.json.decode(reply.content, type=Status).models:
                    held.update(model.placement.bytes_by_device)
    except (httpx.HTTPError, msgspec.DecodeError, MoorageError, OSError) as error:
        message = f"No running server could be asked what it holds: {describe(error).splitlines()[0]}"
        remedy = "If one is running, its models' memory was counted as taken."
        return held, [Problem(code="server_unreadable", message=message, remedy=remedy, severity="notice")]
    return held, []


def _misfits(plans: dict[str, Plan]) -> Iterator[Problem]:
    placed: list[str] = []
    for name, plan in plans.items():
        if plan.fits:
            placed.append(f'"{name}"')
            continue
        beside = f" beside {', '.join(placed)}" if placed else ""
        yield Problem(
            code="preload_failed",
            message=f'Model "{name}" does not fit{beside}.',
            remedy=" ".join(plan.placement.reasons),
        )


def _render(report: _Report) -> Iterator[str]:
    if report.path:
        yield f"{report.path}: {len(report.models)} model{'s' * (len(report.models) != 1)}"
    else:
        yield f"There is no config file, so the defaults hold. Name one, or write {default_path()}."
    for name, plan in report.preloads.items():
        if plan.fits:
            sizes = ", ".join(f"{use.id} {format_bytes(use.total_bytes)}" for use in plan.devices)
            layers = f"{plan.gpu_layers} of {plan.layers} layers on GPUs"
            yield f"  preload {name}: {layers}, context {plan.context:,}; {sizes}"
            if plan.gpu_layers < plan.layers or plan.cpu_experts:
                yield from (f"    {reason}" for reason in plan.reasons)
    for problem in report.problems:
        yield f"  {problem.severity} {problem.code}: {problem.message} {problem.remedy}"
    yield "No faults." if report.ok else "The file is valid, but it would not work on this machine."


async def _schema(invocation: Invocation) -> int:
    from moorage.core.config.schema import config_schema

    print(json.dumps(config_schema(cast("CommandLine", invocation).startup.registry.manifests), indent=2))
    return 0


COMMANDS = [
    Command(
        name="config check",
        help="check the config file, and plan its preloaded models together",
        run=_check,
        reports=True,
    ),
    Command(name="config schema", help="print a JSON Schema of the config file", run=_schema, reports=True),
]
