"""The `moorage` command: gathers the subcommands of core and the plugins, and runs one."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

from moorage.core import VERSION
from moorage.core.cli import config, doctor, serve
from moorage.core.cli.invocation import CommandLine
from moorage.core.config.loading import Startup, start
from moorage.core.errors import ConfigError, MoorageError
from moorage.core.logs import set_log_level
from moorage.core.registry import Registry
from moorage.core.types.extensions import Command

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(argv)
    except MoorageError as error:
        print(f"moorage: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as in `moorage list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _run(argv: Sequence[str] | None) -> int:
    if sys.stdin is None:  # closed: the next file to be opened would take its place
        sys.stdin = Path(os.devnull).open()  # noqa: SIM115
    set_log_level("critical")  # a command speaks for itself; `serve` turns the log on
    early = _common_options()
    startup: Startup | ConfigError
    try:
        startup = start(getattr(early.parse_known_args(argv)[0], "config", None))
    except ConfigError as error:
        startup = error  # help and usage errors need no config
    registry = startup.registry if isinstance(startup, Startup) else Registry()
    parser = _parser(_commands(registry), registry)
    args = parser.parse_args(argv)
    if not hasattr(args, "command"):
        getattr(args, "group", parser).print_help()
        return 2
    if isinstance(startup, ConfigError):
        raise startup
    command: Command = args.command
    if command.name not in ("serve", "doctor") and not command.name.startswith("plugin "):
        for problem in registry.problems:
            print(f"warning: {problem.message} {problem.remedy}", file=sys.stderr)

    async def invoke() -> int:
        return await command.run(CommandLine(args, startup))

    return _event_loop()(invoke())


def _commands(registry: Registry) -> list[Command]:
    own = ("core", [*serve.COMMANDS, *doctor.COMMANDS, *config.COMMANDS])
    claimed: dict[str, tuple[str, Command]] = {}
    for plugin, commands in (own, *registry.each("moorage_register_commands")):
        try:
            for command in commands:
                _add_arguments(
                    ArgumentParser(parents=[_common_options()]), command
                )  # a trial, which may raise
                if rival := next(
                    (by for name, (by, _) in claimed.items() if _clash(name, command.name)), None
                ):
                    registry.report(
                        plugin, f'claims the command "{command.name}", which "{rival}" already has.'
                    )
                else:
                    claimed[command.name] = plugin, command
        except Exception as error:
            registry.raised(plugin, "moorage_register_commands", error)
    return sorted(
        (command for _, command in claimed.values()), key=lambda c: (" " in c.name, c.name != "serve")
    )


def _clash(first: str, second: str) -> bool:
    return f"{first} ".startswith(f"{second} ") or f"{second} ".startswith(f"{first} ")


def _common_options() -> ArgumentParser:
    common = ArgumentParser(prog="moorage", add_help=False, allow_abbrev=False)
    common.add_argument("--config", metavar="FILE", help="the config file (default: $MOORAGE_CONFIG)")
    return common


def _parser(commands: Sequence[Command], registry: Registry) -> ArgumentParser:
    absent = registry.absentees()
    parser = ArgumentParser(
        prog="moorage",
        description="Serve local language models, and know where they really run.",
        parents=[_common_options()],
        usage=f"moorage COMMAND ...\n{absent}" if absent else None,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"moorage {VERSION}")
    levels = {"": parser.add_subparsers(title="commands", metavar="COMMAND", prog="moorage")}
    for command in commands:
        group, _, word = command.name.rpartition(" ")
        if group not in levels:
            words = ", ".join(
                other.name.split()[-1] for other in commands if other.name.startswith(f"{group} ")
            )
            holder = levels[""].add_parser(group, help=words, parents=[_common_options()])
            holder.set_defaults(group=holder)
            levels[group] = holder.add_subparsers(title="commands", metavar="COMMAND")
        leaf = levels[group].add_parser(
            word, help=command.help, description=command.help, parents=[_common_options()], allow_abbrev=False
        )
        _add_arguments(leaf, command)
    return parser


def _add_arguments(parser: ArgumentParser, command: Command) -> None:
    parser.set_defaults(command=command)
    if command.reports:
        parser.add_argument("--json", action="store_true", help="print JSON")
    if command.configure:
        command.configure(parser)


def _event_loop() -> Callable[[Coroutine[Any, Any, int]], int]:
    if sys.platform == "win32":
        import asyncio

        return asyncio.run
    import uvloop

    return uvloop.run
