"""`moorage usage`. It asks the running server, which knows its pool, or else reads this machine's ledger."""

import sys
from argparse import ArgumentParser
from contextlib import AsyncExitStack

from msgspec import Struct, structs

from moorage.sdk import Command, Invocation
from moorage.sdk.terminal import print_json, print_table, printable

DEFAULT_DAYS = 30


class Row(Struct, frozen=True):
    key: str
    day: str
    model: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Report(Struct, frozen=True):
    usage: list[Row]
    warnings: list[str]


async def _usage(invocation: Invocation) -> int:
    from moorage.sdk.client import ApiClient

    async with invocation.server() as http, AsyncExitStack() as stack:
        if http:
            client = ApiClient(http)
        else:
            print("No Moorage server is running, so this is this machine's own record.", file=sys.stderr)
            client = await stack.enter_async_context(ApiClient.in_process(invocation, "auth"))
        report = await client.call("GET", f"/moorage/usage?days={invocation.args.days}", None, Report)
    if invocation.args.json:
        print_json(report)
        return 0
    rows = [structs.astuple(row) for row in report.usage]
    rows.append(("total", "", "", *(sum(row[column] for row in rows) for column in range(3, 7))))
    cells = [
        [printable(key or "-"), day, printable(model), *(f"{n:,}" for n in counts)]
        for key, day, model, *counts in rows
    ]
    print_table(("KEY", "DAY", "MODEL", "REQUESTS", "PROMPT", "CACHED", "REPLY"), cells)
    for warning in report.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return 0


def _configure(parser: ArgumentParser) -> None:
    meaning = f"how many days to show, today included (default: {DEFAULT_DAYS})"
    parser.add_argument("--days", type=int, default=DEFAULT_DAYS, metavar="N", help=meaning)


COMMAND = Command(
    name="usage",
    help="show the tokens used, by key, model and day",
    run=_usage,
    configure=_configure,
    reports=True,
)
