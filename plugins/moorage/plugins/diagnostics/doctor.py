"""`moorage doctor`: one screen of plain text, fit to paste into a bug report."""

import asyncio
import platform
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct, structs

from moorage.sdk import (
    VERSION,
    Backend,
    Command,
    Config,
    Device,
    Inventory,
    Invocation,
    MoorageError,
    Problem,
    format_bytes,
    has_fault,
)
from moorage.sdk.terminal import describe_kernels, format_table, print_json

_SERVER_SECONDS = 5
_WAITING = "Still testing. The first time, the CPU's kernels are compiled, which may take a minute."


class _Health(Struct):
    problems: tuple[Problem, ...]


async def _doctor(invocation: Invocation) -> int:
    async with invocation.host() as host:
        slow = asyncio.get_running_loop().call_later(4, lambda: print(_WAITING, file=sys.stderr))
        inventory = (await host.inventory(kernels=True)).including(host.status().problems)
        slow.cancel()
    inventory = inventory.including(await _seen_only_by_server(invocation, inventory.all_problems()))
    if invocation.args.json:
        print_json(inventory)
    else:
        print("\n".join(render(inventory, invocation.config, min(shutil.get_terminal_size().columns, 120))))
    return int(has_fault(inventory.all_problems()))


async def _seen_only_by_server(invocation: Invocation, known: Sequence[Problem]) -> list[Problem]:
    """A service has its own user and environment, so it may fail where this shell does not."""
    import httpx

    try:
        async with invocation.server() as client:
            if client is None:
                return []
            reply = await client.get("/health", timeout=_SERVER_SECONDS)
        problems = msgspec.json.decode(reply.content, type=_Health).problems
    except (httpx.HTTPError, msgspec.DecodeError, MoorageError) as error:
        message = f"A server is running, but gave no health report: {error}"
        remedy = "Read its log."
        return [Problem(code="server_unreadable", message=message, remedy=remedy, severity="notice")]
    return [
        structs.replace(problem, message=f"In the running server: {problem.message}")
        for problem in problems
        if problem not in known
    ]


def render(inventory: Inventory, config: Config, width: int) -> Iterator[str]:
    yield f"Moorage {VERSION}, Python {platform.python_version()}, {platform.platform(terse=True)}"
    yield f"config {config.path or '(none)'}, home {config.home}"
    yield "\nDevices"
    yield from _table([_device_row(device) for device in inventory.devices], _device_facts(inventory.devices))
    yield "\nBackends"
    yield from _table([_backend_row(backend, inventory.devices) for backend in inventory.backends], {})
    if inventory.kernels:
        yield "\nCPU kernels"
        for line in describe_kernels(inventory.kernels):
            yield from textwrap.wrap(line, width, initial_indent="  ", subsequent_indent="    ")
    problems = inventory.all_problems()
    for title, severity in (("Faults", "fault"), ("Notices", "notice")):
        if chosen := [problem for problem in problems if problem.severity == severity]:
            yield f"\n{title}"
            yield from _problems(chosen, width)
    yield f"\n{_summary(inventory)}"


def _device_row(device: Device) -> tuple[str, ...]:
    memory = f"{format_bytes(device.free_bytes)} free of {format_bytes(device.total_bytes)}"
    verdict = (
        f"ok with {', '.join(device.backends)}" if device.usable else f"unused: {_codes(device.problems)}"
    )
    kind = device.kind if device.kind not in ("cpu", "discrete") else ""
    traits = ", ".join(filter(None, (device.architecture, kind, device.pci)))
    return device.id, f"{device.name} ({traits})" if traits else device.name, memory, verdict


def _device_facts(devices: Sequence[Device]) -> dict[str, list[str]]:
    """By device id. What a run of cards share, such as their driver, is said once, under the last."""
    following = [*(device.details for device in devices[1:]), None]
    return {
        device.id: [f"{name}: {value}" for name, value in device.details.items()]
        for device, after in zip(devices, following, strict=False)
        if device.details != after
    }


def _backend_row(backend: Backend, devices: Sequence[Device]) -> tuple[str, ...]:
    passed = [device.id for device in devices if backend.name in device.backends]
    verdicts = [f"proved on {', '.join(passed)}" if passed else "", _codes(backend.problems)]
    return backend.name, backend.path or "built in", "; ".join(filter(None, verdicts)) or "not tried"


def _codes(problems: Sequence[Problem]) -> str:
    return ", ".join(dict.fromkeys(problem.code for problem in problems if problem.code != "worked_before"))


def _table(rows: Sequence[tuple[str, ...]], notes: dict[str, list[str]]) -> Iterator[str]:
    if not rows:
        yield "  none"
    indent = " " * (max((len(row[0]) for row in rows), default=0) + 4)
    for row, line in zip(rows, format_table(rows, gap=2), strict=True):
        yield f"  {line}"
        yield from (indent + note for note in notes.get(row[0], ()))


def _problems(problems: Sequence[Problem], width: int) -> Iterator[str]:
    """Four cards with one trouble get one fix."""
    groups: dict[tuple[str, str], list[str]] = {}
    for problem in problems:
        groups.setdefault((problem.code, problem.remedy), []).append(problem.message)
    for (code, remedy), messages in groups.items():
        yield f"  {code}"
        for text in (*messages, f"Fix: {remedy}"):
            yield from _wrap(text, width)


def _wrap(text: str, width: int) -> Iterator[str]:
    """A command between backquotes is never broken, so that it can be copied."""
    parts = text.split("`")
    parts[1::2] = [command.replace(" ", "\0") for command in parts[1::2]]
    lines = textwrap.wrap(
        "`".join(parts),
        width,
        initial_indent="    ",
        subsequent_indent="      ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return (line.replace("\0", " ") for line in lines)


def _summary(inventory: Inventory) -> str:
    """It never says that there is no GPU: one behind a broken driver is not among the devices."""
    gpus = [device for device in inventory.devices if device.kind != "cpu" and device.wanted]
    faults = sum(problem.severity == "fault" for problem in inventory.all_problems())
    devices = f"{sum(gpu.usable for gpu in gpus)} of {len(gpus)} GPUs proved" if gpus else "No GPU to use"
    return f"{devices}; {faults or 'no'} fault{'' if faults == 1 else 's'}."


DOCTOR = Command(
    name="doctor",
    help="test each device and backend, and say how to fix what fails",
    run=_doctor,
    reports=True,
    shows_problems=True,
)
