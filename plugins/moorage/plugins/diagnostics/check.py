"""`moorage config check` and `moorage config schema`."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from moorage.sdk import (
    Command,
    Host,
    Invocation,
    ModelSettings,
    MoorageError,
    NotFoundError,
    Placement,
    Plan,
    Problem,
    Settings,
    Status,
    format_bytes,
    has_fault,
)
from moorage.sdk.terminal import print_json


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
    config, plans = invocation.config, {}
    async with invocation.host() as host:
        missing = [problem for name in config.models for problem in await _look_for(name, host, invocation)]
        refusals = invocation.start_problems(running=await _may_be_running(invocation))
        problems = [
            *host.status().problems,
            *refusals,
            *_missing_guards(invocation),
            *_missing_tables(invocation),
        ]
        absent = {problem.model for problem in missing if problem.code == "model_missing"}
        preloads = [name for name, model in config.models.items() if model.preload and name not in absent]
        if preloads and not has_fault(missing):
            freed, doubts = await _held_by_server(invocation)
            plans = await _plan_preloads(preloads, host, invocation, freed)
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
    if invocation.args.json:
        print_json(report)
    else:
        print("\n".join(_render(report, invocation.default_config_path)))
    return 0 if report.ok else 1


async def _plan_preloads(
    names: list[str], host: Host, invocation: Invocation, freed: Counter[str]
) -> dict[str, Plan]:
    """In the file's order, each in what the earlier ones leave."""
    plans, held = {}, Counter({device: -size for device, size in freed.items()})
    for name in names:
        plans[name] = plan = await host.plan(name, invocation.caller, held=held)
        held.update(plan.placement.bytes_by_device if plan.fits else {})
    return plans


def _missing_tables(invocation: Invocation) -> Iterator[Problem]:
    """A table that is in the file has been checked already. An absent one may have a required key."""
    for name, manifest in invocation.manifests.items():
        try:
            invocation.config.plugin_settings(name, manifest.settings or Settings)
        except MoorageError as error:
            yield Problem(code="plugin_failed", message=error.cause, remedy=error.remedy)


def _missing_guards(invocation: Invocation) -> Iterator[Problem]:
    config, remedy = invocation.config, "The server will not start. Change `disable` under [plugins]."
    for name in sorted(set(config.required_plugins) & set(config.disabled_plugins)):
        yield Problem(
            code="plugin_failed", message=f'Plugin "{name}" is required, and disabled.', remedy=remedy
        )
    has_keys = config.server.api_keys or config.server.api_keys_file
    if has_keys and not invocation.hook_order["moorage_authenticate"]:
        yield Problem(code="plugin_failed", message="No plugin can check the API keys.", remedy=remedy)
    if (
        config.server.require_key
        and not has_keys
        and {*invocation.hook_order["moorage_authenticate"]} <= {"auth"}
    ):
        message = "The config has `require_key`, and there is no API key."
        yield Problem(code="start_refused", message=message, remedy="Set MOORAGE_API_KEYS, or `api_keys`.")


async def _look_for(name: str, host: Host, invocation: Invocation) -> list[Problem]:
    key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else f'"{name}"'
    settings, table = host.config.models[name], f"[models.{key}]"
    try:
        model = await host.resolve(name, invocation.caller)
    except MoorageError as error:
        is_path = error.details.get("is_file") or os.path.isabs(settings.source or "")  # noqa: PTH117
        can_be_pulled, pulls = (
            isinstance(error, NotFoundError) and not is_path,
            host.config.server.pull_models,
        )
        can_wait = can_be_pulled and (pulls or not settings.preload)
        severity: Literal["fault", "notice"] = "notice" if can_wait else "fault"
        message = f"{table}: {error.cause}"
        remedy = "The server will try to pull it." if can_be_pulled and pulls else error.remedy
        return [Problem(code="model_missing", message=message, remedy=remedy, severity=severity, model=name)]
    return [*model.problems, *_missing_projector(table, settings)]


def _missing_projector(table: str, settings: ModelSettings) -> Iterator[Problem]:
    if settings.projector and settings.vision and not os.access(settings.projector, os.F_OK):
        message = f"{table}: There is no file {settings.projector}."
        yield Problem(code="model_missing", message=message, remedy="Correct `projector`.")


async def _may_be_running(invocation: Invocation) -> bool:
    try:
        async with invocation.server() as client:
            return client is not None
    except (MoorageError, OSError):  # it is slow, or has yet to be given its renewed certificate
        return True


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
        message = (
            f"No running server could be asked what it holds: {(str(error) or repr(error)).splitlines()[0]}"
        )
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


def _render(report: _Report, default_path: str) -> Iterator[str]:
    if report.path:
        yield f"{report.path}: {len(report.models)} model{'s' * (len(report.models) != 1)}"
    else:
        yield f"There is no config file, so the defaults hold. Name one, or write {default_path}."
    for name, plan in report.preloads.items():
        if plan.unmeasured:
            yield f"  preload {name}: {' '.join(plan.reasons)}"
        elif plan.fits:
            sizes = ", ".join(f"{use.id} {format_bytes(use.total_bytes)}" for use in plan.devices)
            layers = f"{plan.gpu_layers} of {plan.layers} layers on GPUs"
            yield f"  preload {name}: {layers}, context {plan.context:,}; {sizes}"
            if plan.gpu_layers < plan.layers or plan.cpu_experts:
                yield from (f"    {reason}" for reason in plan.reasons)
    for problem in report.problems:
        yield f"  {problem.severity} {problem.code}: {problem.message} {problem.remedy}"
    yield "No faults." if report.ok else "The file is valid, but it would not work on this machine."


async def _schema(invocation: Invocation) -> int:
    from moorage.plugins.diagnostics.schema import config_schema

    print_json(config_schema(invocation.config_layout, invocation.manifests))
    return 0


COMMANDS = [
    Command(
        name="config check",
        help="check the config file, and plan its preloaded models together",
        run=_check,
        reports=True,
        uses_whole_config=True,
    ),
    Command(name="config schema", help="print a JSON Schema of the config file", run=_schema, reports=True),
]
