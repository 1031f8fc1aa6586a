"""`moorage ps` and `moorage stop`: the running server's loaded models."""

import asyncio
import sys
from argparse import ArgumentParser
from datetime import UTC, datetime
from typing import Any

import msgspec

from moorage.plugins.control.session import checked
from moorage.plugins.control.wording import where
from moorage.sdk import Command, Invocation, LoadedStatus, MoorageError, Status, format_bytes
from moorage.sdk.terminal import print_json, print_table

_WARNINGS_SHOWN = 5
_WAITING = "Waiting for its running requests to end. It is unloaded then, even after Ctrl-C."


async def _ps(invocation: Invocation) -> int:
    status = msgspec.convert(await _call(invocation, "GET", "/moorage/status"), Status)
    if invocation.args.json:
        print_json(status)
        return 0
    print_table(("NAME", "SIZE", "RUNS ON", "CONTEXT", "REQUESTS", "UNTIL"), [_row(m) for m in status.models])
    for model in status.models:
        if model.placement.gpu_layers < model.placement.layers and model.placement.reasons:
            print(f"\n{model.name}:", *(f"  {reason}" for reason in model.placement.reasons), sep="\n")
    if status.warnings:
        print("\nRecent warnings:")
    for warning in status.warnings[:_WARNINGS_SHOWN]:
        client = warning.client if warning.client.isprintable() else repr(warning.client)
        print(f"  {warning.model}, {warning.count}x, for {client or 'an unnamed client'}: {warning.message}")
    return 0


async def _stop(invocation: Invocation) -> int:
    slow = asyncio.get_running_loop().call_later(2, lambda: print(_WAITING, file=sys.stderr))
    answer = await _call(invocation, "POST", "/moorage/unload", {"model": invocation.args.model})
    slow.cancel()
    if answer["warnings"]:
        raise MoorageError(" ".join(answer["warnings"]), "Change that and send the server SIGHUP.")
    return 0


async def _call(invocation: Invocation, method: str, path: str, body: object = None) -> Any:
    async with invocation.server() as client:
        if client is None:
            raise MoorageError(
                f"No Moorage server is running at {invocation.config.server.listen}.",
                "Start one with `moorage serve`, or set MOORAGE_HOST.",
            )
        return (await checked(await client.request(method, path, json=body))).json()


def _row(model: LoadedStatus) -> tuple[str, ...]:
    placement = model.placement
    requests = (
        f"{model.running} running, {model.waiting} waiting" if model.running or model.waiting else "idle"
    )
    size = format_bytes(placement.total_bytes)
    return model.name, size, where(placement), f"{placement.context:,}", requests, _until(model.expires_at)


def _until(moment: datetime | None) -> str:
    if moment is None:
        return "forever"
    seconds = max((moment - datetime.now(UTC)).total_seconds(), 0)
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.0f} {unit} from now"


def _name_a_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")


COMMANDS = [
    Command(name="ps", help="show the loaded models, and where they really run", run=_ps, reports=True),
    Command(name="stop", help="unload a model from the running server", run=_stop, configure=_name_a_model),
]
