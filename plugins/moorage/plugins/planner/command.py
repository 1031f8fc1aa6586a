"""`moorage plan`."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from moorage.sdk import CacheType, Command, Inventory, Invocation, MoorageError, Placement
from moorage.sdk.config import QuantityError, parse_count
from moorage.sdk.terminal import print_json

if TYPE_CHECKING:
    import httpx

_MAX_CONTEXT, _MAX_PARALLEL = 2**31 - 1, 64


class Answer(Placement, frozen=True, kw_only=True):
    """A plan, as `POST /moorage/plan` and `--json` spell it."""

    fits: bool
    backend: str


def _configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name, a file, or a model that is not downloaded yet"
    )
    parser.add_argument(
        "--context", metavar="N", type=lambda text: _count(text, _MAX_CONTEXT), help="in tokens, as in 32k"
    )
    parser.add_argument(
        "--parallel",
        metavar="N",
        type=lambda text: _count(text, _MAX_PARALLEL),
        help="requests served at once",
    )
    parser.add_argument(
        "--kv-cache", metavar="T", type=str.lower, choices=get_args(CacheType), help="one of %(choices)s"
    )


def _count(text: str, most: int) -> int:
    try:
        number = parse_count(text)
    except QuantityError as error:
        raise ArgumentTypeError(str(error)) from error
    if not 1 <= number <= most:
        raise ArgumentTypeError(f"it must be from 1 to {most:,}")
    return number


async def _run(invocation: Invocation) -> int:
    args = invocation.args
    overrides = {"context": args.context, "parallel": args.parallel, "kv_cache": args.kv_cache}
    answer, inventory = await _ask_server(invocation, overrides) or await _plan_here(invocation, overrides)
    if args.json:
        print_json(answer)
    else:
        from moorage.plugins.planner.display import show_plan

        show_plan(args.model, answer, answer.fits, inventory.devices)
    return 0 if answer.fits else 1


async def _ask_server(invocation: Invocation, overrides: dict[str, Any]) -> tuple[Answer, Inventory] | None:
    """A running server knows which of its models it would evict. But it takes no paths."""
    model = invocation.args.model
    if _is_path(model):
        return None
    async with invocation.server() as client:
        if client is None:
            return None
        print(f"Asking the server at {client.base_url}, with the config that it has loaded", file=sys.stderr)
        body = {"model": model} | {name: value for name, value in overrides.items() if value is not None}
        answer = msgspec.convert(_read(await client.post("/moorage/plan", json=body)), Answer)
        return answer, msgspec.convert(_read(await client.get("/moorage/devices")), Inventory)


async def _plan_here(invocation: Invocation, overrides: dict[str, Any]) -> tuple[Answer, Inventory]:
    async with invocation.host() as host:
        plan = await host.plan(invocation.args.model, invocation.caller, **overrides)
        fields = msgspec.structs.asdict(plan.placement)
        return Answer(**fields, fits=plan.fits, backend=plan.backend), await host.inventory()


def _is_path(reference: str) -> bool:
    return os.path.isfile(reference) or reference.startswith(("/", "~", "./", "../"))  # noqa: PTH113 (never raises)


def _read(response: "httpx.Response") -> object:
    try:
        body = response.json()
    except ValueError as error:
        raise MoorageError(
            f"The server at {response.url.netloc.decode()} answered {response.status_code}, and not in JSON.",
            "Check that it is Moorage that listens there.",
        ) from error
    if response.is_error:
        raise MoorageError(str(body.get("error", body) if isinstance(body, dict) else body))
    return body


PLAN = Command(
    name="plan",
    help="show where a model would go, and why, without loading it",
    run=_run,
    configure=_configure,
    reports=True,
)
