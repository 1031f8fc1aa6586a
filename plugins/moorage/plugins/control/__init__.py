"""Moorage's own API under `/moorage/`, and the commands that use it: `run`, `bench`, `ps` and `stop`."""

from collections.abc import Sequence

from moorage.sdk import Command, Host, Route, hookimpl


@hookimpl
def moorage_register_routes(host: Host) -> Sequence[Route]:
    from moorage.plugins.control.routes import ControlApi

    return ControlApi(host).routes()


@hookimpl
def moorage_register_commands() -> Sequence[Command]:
    from moorage.plugins.control import bench, ps, run

    return [run.COMMAND, *ps.COMMANDS, bench.COMMAND]
