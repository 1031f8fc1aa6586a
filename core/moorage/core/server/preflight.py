"""The steps of a start that read files or touch the network's stack, tried without starting."""

import errno
import os
import socket
from collections.abc import Callable, Iterator

from moorage.core.config.address import parse_listen
from moorage.core.config.keys import with_key_file
from moorage.core.errors import MoorageError, Problem, notice
from moorage.core.types.settings import Config


def start_problems(config: Config, *, running: bool = False) -> Iterator[Problem]:
    """What would stop a server with this config on this machine, apart from its plugins.

    `running`: a Moorage is at its address already, so that is not held against it.
    """
    from moorage.core.server.listener import tls_context

    server = config.server
    steps: dict[tuple[str, ...], Callable[[], object]] = {
        ("api_keys_file",): lambda: with_key_file(config),
        ("tls_certificate", "tls_key"): lambda: tls_context(server),
        (): lambda: _try_address(server.listen, running=running),
    }
    for keys, step in steps.items():
        hidden = [key for key in keys if _is_hidden(getattr(server, key))]
        for key in hidden:  # as it should be, where only the service may read it
            message = f"server.{key} is {getattr(server, key)}, which this user cannot read."
            yield notice("secret_unreadable", message, "Run the check as the server's own user.")
        try:
            if not hidden:
                step()
        except MoorageError as error:
            yield Problem(code="start_refused", message=error.cause, remedy=error.remedy)


def _is_hidden(path: str | None) -> bool:
    try:
        os.close(os.open(path or os.devnull, os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _try_address(address: str, *, running: bool) -> None:
    """It binds but does not listen, so a server that is just starting is not kept from its port."""
    from moorage.core.server.listener import cannot_listen

    host, port = parse_listen(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            trial.bind((host, 0 if running else port))
    except OSError as error:
        with socket.socket(family) as caller:  # a port may also be in use for a moment, by a client
            caller.settimeout(1)
            if error.errno != errno.EADDRINUSE or caller.connect_ex((host, port)) == 0:
                raise cannot_listen(address, error) from error
