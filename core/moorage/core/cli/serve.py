"""`moorage serve`."""

from argparse import ArgumentParser

from moorage.core.cli.invocation import CommandLine
from moorage.core.types.extensions import Command, Invocation


def _configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="where to listen, in place of the config's address"
    )


async def _serve(invocation: Invocation) -> int:
    from moorage.core.server.lifecycle import run_server

    assert isinstance(invocation, CommandLine)
    await run_server(invocation.startup, invocation.args.listen or invocation.config.server.listen)
    return 0


COMMANDS = [Command(name="serve", help="run the server", run=_serve, configure=_configure)]
