"""The `[plugins.rpc]` table, and the addresses in it."""

import re
from typing import Annotated

from msgspec import Meta

from moorage.sdk import GIB, Bytes, ConfigError, Count, Seconds, Settings

DEFAULT_PORT = 50052

_ADDRESS = re.compile(r"(?:tcp://)?(?P<host>[a-z0-9_][a-z0-9_.-]{0,252})?(?::(?P<port>[0-9]{1,5}))?/?")


class WorkerSettings(Settings, frozen=True, kw_only=True):
    """How `moorage worker` behaves on this machine."""

    listen: str = f"127.0.0.1:{DEFAULT_PORT}"
    devices: tuple[str, ...] = ()
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    connections: Count = 16
    cache: Bytes = 64 * GIB


class RpcSettings(Settings, frozen=True, kw_only=True):
    workers: tuple[str, ...] = ()
    timeout: Seconds = 10
    """How long a worker may take to say how it is."""
    worker: WorkerSettings = WorkerSettings()

    def __post_init__(self) -> None:
        try:
            for address in (*self.workers, self.worker.listen):
                parse_address(address)
        except ConfigError as error:
            raise ValueError(str(error)) from error  # which msgspec reports with its place
        if not 0 < self.timeout <= 3600:
            raise ValueError("`timeout` must be more than 0 s, and at most an hour.")


def parse_address(text: str) -> tuple[str, int]:
    """Read `HOST:PORT`. Left out, the host is loopback and the port is the usual one."""
    found = _ADDRESS.fullmatch(text.strip().lower())
    if not found or not any(found.groups()) or int(found["port"] or 0) > 65535:
        raise ConfigError(
            f"{text!r} is not a worker's address.",
            f'Write HOST:PORT with a name or an IPv4 address, as in "127.0.0.1:{DEFAULT_PORT}".',
        )
    host, port = found["host"] or "127.0.0.1", found["port"]
    if host.isdecimal():
        raise ConfigError(f"{text!r} is not a worker's address.", f'For a port, write "127.0.0.1:{host}".')
    return host, int(port or DEFAULT_PORT)
