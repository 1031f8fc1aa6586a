"""`moorage doctor`, `config check`, `config schema` and `/openapi.json`."""

from collections.abc import Sequence
from functools import partial

from moorage.sdk import Command, Host, Route, hookimpl


@hookimpl
def moorage_register_commands() -> Sequence[Command]:
    from moorage.plugins.diagnostics import check, doctor

    return [doctor.DOCTOR, *check.COMMANDS]


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.diagnostics.openapi import describe

    return [Route(path="/openapi.json", handler=partial(describe, host))]
