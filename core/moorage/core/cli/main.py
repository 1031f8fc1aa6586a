"""The `moorage` command: gathers the subcommands of core and the plugins, and runs one."""

import codecs
import io
import os
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from moorage.core import VERSION
from moorage.core.cli import completion
from moorage.core.cli.invocation import CommandLine
from moorage.core.config.loading import Startup, start
from moorage.core.errors import ConfigError, MoorageError
from moorage.core.logs import set_log_level
from moorage.core.plugins import PluginManager
from moorage.core.types.extensions import Command, Invocation

_INTERRUPTED = 130
_ALIASES = {"list": "ls"}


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
    if isinstance(sys.stdout, io.TextIOWrapper):  # the C locale says ASCII, where terminals take UTF-8
        is_ascii = codecs.lookup(sys.stdout.encoding).name == "ascii"
        sys.stdout.reconfigure(encoding="utf-8" if is_ascii else None, errors="replace")
    set_log_level("critical")  # a command speaks for itself; `serve` turns the log on
    early = _common_options()
    startup: Startup | ConfigError
    try:
        startup = start(getattr(early.parse_known_args(argv)[0], "config", None))
    except ConfigError as error:
        startup = error  # help and usage errors need no config
    plugins = startup.plugins if isinstance(startup, Startup) else PluginManager()
    parser = _parser(_commands(plugins), plugins)
    completion.answer_shell(parser, startup if isinstance(startup, Startup) else None)
    args = parser.parse_args(argv)
    if hasattr(args, "help_topic"):
        parser.parse_args([*args.help_topic, "--help"])
    if not hasattr(args, "command"):
        getattr(args, "group", parser).print_help()
        return 2
    if isinstance(startup, ConfigError):
        raise startup
    command: Command = args.command
    if command.uses_whole_config:
        startup.require()
    if command.name != "serve" and hasattr(signal, "SIGHUP"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    if not command.shows_problems:
        for problem in plugins.problems:
            print(f"warning: {problem.message} {problem.remedy}", file=sys.stderr)

    async def invoke() -> int:
        return await command.run(CommandLine(args, startup))

    return _event_loop(command)(invoke())


async def _serve(invocation: Invocation) -> int:
    from moorage.core.server.lifecycle import run_server

    assert isinstance(invocation, CommandLine)
    await run_server(invocation.startup, invocation.args.listen or invocation.config.server.listen)
    return 0


def _serve_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="where to listen, in place of the config's address"
    )


def _commands(plugins: PluginManager) -> list[Command]:
    serve = Command(
        name="serve",
        help="run the server",
        run=_serve,
        configure=_serve_options,
        shows_problems=True,
        uses_whole_config=True,
    )
    own = ("core", [serve, completion.COMMAND])
    claimed: dict[str, tuple[str, Command]] = {}
    for plugin, commands in (own, *plugins.call_each("moorage_register_commands")):
        try:
            for command in commands:
                _add_arguments(ArgumentParser(parents=[_common_options()]), command)  # which may raise
                if rivals := [owner for name, (owner, _) in claimed.items() if _clash(name, command.name)]:
                    plugins.report(
                        plugin, f'claims the command "{command.name}", which "{rivals[0]}" already has.'
                    )
                else:
                    claimed[command.name] = plugin, command
        except Exception as error:
            plugins.report_exception(plugin, "moorage_register_commands", error)
    return sorted((command for _, command in claimed.values()), key=lambda c: (" " in c.name, c is not serve))


def _clash(first: str, second: str) -> bool:
    return f"{first} ".startswith(f"{second} ") or f"{second} ".startswith(f"{first} ")


@cache
def _common_options() -> ArgumentParser:
    common = ArgumentParser(prog="moorage", add_help=False, allow_abbrev=False)
    common.add_argument("--config", metavar="FILE", help="the config file (default: $MOORAGE_CONFIG)")
    return common


def _parser(commands: Sequence[Command], plugins: PluginManager) -> ArgumentParser:
    absent = plugins.inactive()
    parser = ArgumentParser(
        prog="moorage",
        description="Serve local language models, and know where they really run.",
        parents=[_common_options()],
        usage=f"moorage COMMAND ...\n{absent}" if absent else None,
        allow_abbrev=False,
    )
    parser.add_argument("-v", "--version", action="version", version=f"moorage {VERSION}")
    levels = {"": parser.add_subparsers(title="commands", metavar="COMMAND", prog="moorage")}
    taken = {command.name.split()[0] for command in commands}
    for command in commands:
        group, _, word = command.name.rpartition(" ")
        if group not in levels:
            words = ", ".join(
                other.name.split()[-1] for other in commands if other.name.startswith(f"{group} ")
            )
            holder = levels[""].add_parser(group, help=words, parents=[_common_options()])
            holder.set_defaults(group=holder)
            levels[group] = holder.add_subparsers(title="commands", metavar="COMMAND")
        alias = _ALIASES.get(command.name)
        leaf = levels[group].add_parser(
            word,
            aliases=[alias] if alias and alias not in taken else [],
            help=command.help,
            description=command.help,
            parents=[_common_options()],
            allow_abbrev=False,
        )
        _add_arguments(leaf, command)
    if "help" not in taken:
        helper = levels[""].add_parser("help", help="explain a command", parents=[_common_options()])
        helper.add_argument("help_topic", metavar="COMMAND", nargs="*")
    return parser


def _add_arguments(parser: ArgumentParser, command: Command) -> None:
    parser.set_defaults(command=command)
    if command.reports:
        parser.add_argument("--json", action="store_true", help="print JSON")
    if command.configure:
        command.configure(parser)


def _event_loop(command: Command) -> Callable[[Coroutine[Any, Any, int]], int]:
    """uvloop is for the server alone: a terminal that it watches is left non-blocking, for the shell too."""
    if command.name != "serve" or sys.platform == "win32":
        import asyncio

        return asyncio.run
    return _run_server_loop


def _run_server_loop(work: Coroutine[Any, Any, int]) -> int:
    """A `sys.exit` in any task stops the event loop. It is only a plugin's fault, so the loop goes on."""
    import asyncio

    import uvloop

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        task = runner.get_loop().create_task(work)
        while not task.done():
            with suppress(SystemExit):
                runner.run(asyncio.wait([task]))
        return task.result()
