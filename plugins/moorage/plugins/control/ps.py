"""`moorage ps` and `moorage stop`: the running server's loaded models."""

import asyncio
import sys
from argparse import ArgumentParser
from datetime import datetime
from typing import TYPE_CHECKING

import msgspec

from moorage.plugins.control.wording import where
from moorage.sdk import CPU, Command, Invocation, LoadedStatus, MoorageError, Status, format_bytes, has_fault
from moorage.sdk.terminal import describe_kernels, print_json, print_table

if TYPE_CHECKING:
    import httpx

_WARNINGS_SHOWN = 5
_WAITING = "Waiting for its running requests to end. It is unloaded then, even after Ctrl-C."


async def _ps(invocation: Invocation) -> int:
    from email.utils import parsedate_to_datetime

    response = await _call(invocation, "GET", "/moorage/status")
    status = msgspec.json.decode(response.content, type=Status)
    if invocation.args.json:
        print_json(status)
        return 0
    now = parsedate_to_datetime(response.headers["date"])  # this machine's clock may be another
    rows = [_row(model, now) for model in status.models]
    print_table(("NAME", "SIZE", "RUNS ON", "CONTEXT", "REQUESTS", "UNTIL"), rows)
    for model in status.loading:
        print(f"{model.name}: {model.stage} for {model.seconds:.0f} s, {model.waiting} waiting")
    for reasons, names in _why_on_the_cpu(status).items():
        print(f"\n{', '.join(names)}:", *(f"  {reason}" for reason in reasons), sep="\n")
    for loaded in status.models:
        if (kernels := loaded.placement.kernels) and not loaded.shared_with:
            print(f"\nCPU kernels of {loaded.name}:", *describe_kernels(kernels), sep="\n  ")
    if status.warnings:
        print("\nRecent warnings:")
    for warning in status.warnings[:_WARNINGS_SHOWN]:
        client = warning.client if warning.client.isprintable() else repr(warning.client)
        print(f"  {warning.model}, {warning.count}x, for {client or 'an unnamed client'}: {warning.message}")
    return 0


def _why_on_the_cpu(status: Status) -> dict[tuple[str, ...], list[str]]:
    """The models that share each set of reasons. On a sound machine with no GPU, the CPU needs none."""
    names: dict[tuple[str, ...], list[str]] = {}
    if has_fault(status.problems) or any(device.id != CPU for device in status.devices):
        for model in status.models:
            if model.placement.gpu_layers < model.placement.layers and model.placement.reasons:
                names.setdefault(model.placement.reasons, []).append(model.name)
    return names


async def _stop(invocation: Invocation) -> int:
    slow = asyncio.get_running_loop().call_later(2, lambda: print(_WAITING, file=sys.stderr))
    answer = (await _call(invocation, "POST", "/moorage/unload", {"model": invocation.args.model})).json()
    slow.cancel()
    if answer["warnings"]:
        raise MoorageError(" ".join(answer["warnings"]), "Change that and send the server SIGHUP.")
    return 0


async def _call(invocation: Invocation, method: str, path: str, body: object = None) -> "httpx.Response":
    from moorage.sdk.client import ApiClient

    async with invocation.server() as http:
        if http is None:
            raise MoorageError(
                f"No Moorage server is running at {invocation.config.server.listen}.",
                "Start one with `moorage serve`, or set MOORAGE_HOST.",
            )
        async with ApiClient(http).send(method, path, body) as response:
            await response.aread()
    return response


def _row(model: LoadedStatus, now: datetime) -> tuple[str, ...]:
    placement = model.placement
    requests = (
        f"{model.running} running, {model.waiting} waiting" if model.running or model.waiting else "idle"
    )
    size = format_bytes(placement.total_bytes) if placement.devices else "-"
    size = f"shared with {model.shared_with[0]}" if model.shared_with else size
    context = f"{placement.context:,}" if placement.context else "-"
    return model.name, size, where(placement), context, requests, _until(model.expires_at, now)


def _until(moment: datetime | None, now: datetime) -> str:
    if moment is None:
        return "forever"
    seconds = max((moment - now).total_seconds(), 0)
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.0f} {unit} from now"


def _name_a_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")


COMMANDS = [
    Command(name="ps", help="show the loaded models, and where they really run", run=_ps, reports=True),
    Command(name="stop", help="unload a model from the running server", run=_stop, configure=_name_a_model),
]
