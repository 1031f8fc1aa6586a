"""`GET /moorage/usage`: what each key has used, by model and day."""

import asyncio
import sqlite3
import time
from functools import partial
from operator import add
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.auth.command import DEFAULT_DAYS, Report, Row
from moorage.plugins.auth.ledger import Ledger, day_of
from moorage.plugins.auth.sharing import SHARED_DAYS, SharedUsage
from moorage.sdk import BadRequestError, Host, Route, UnavailableError
from moorage.sdk.web import caller_of, json_response, quoted

_MOST_DAYS = 9999


def route(host: Host, others: SharedUsage | None) -> Route:
    return Route(path="/moorage/usage", handler=partial(_report, host, others))


async def _report(host: Host, others: SharedUsage | None, request: Request) -> Response:
    given = request.query_params.get("days", str(DEFAULT_DAYS))
    if not (given.isdecimal() and len(given) < 10 and 1 <= (days := int(given)) <= _MOST_DAYS):
        raise BadRequestError(f"{quoted(given)} is no number of days.", f"Give 1 to {_MOST_DAYS}.")
    ledger, warnings = Ledger(Path(host.config.home)), []
    try:
        totals = await asyncio.to_thread(ledger.since, day_of(time.time(), days_before=days - 1))
    except sqlite3.Error as error:
        raise UnavailableError(f"{ledger.path} cannot be read: {error}.", "See `/health`.") from error
    try:
        for charges in await others.other_ledgers(days) if others else ():
            for row, counts in charges.items():
                totals[row] = tuple(map(add, counts, totals.get(row, (0, 0, 0, 0))))
    except UnavailableError as error:
        warnings.append(f"{error.cause} Only this server's usage is shown.")
    if others and days > SHARED_DAYS:
        warnings.append(f"The other servers' usage is shown only for the last {SHARED_DAYS} days.")
    caller = caller_of(request)
    rows = [Row(*row, *counts) for row, counts in sorted(totals.items()) if caller.may_see_key(row[0])]
    return json_response(Report(rows, warnings))
