"""What a command is given: its arguments, the settings, and a host or a running server to work with."""

import os
from argparse import Namespace
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from moorage.core import VERSION
from moorage.core.config.address import format_address, parse_listen
from moorage.core.config.loading import Startup
from moorage.core.errors import ConfigError, MoorageError
from moorage.core.registry import HOOKS
from moorage.core.types.extensions import PluginInfo
from moorage.core.types.requests import Caller
from moorage.core.types.settings import Config, ServerSettings

if TYPE_CHECKING:
    import ssl

    import httpx

    from moorage.core.service import Service

_CLIENT = f"moorage/{VERSION}"
_CONNECT_SECONDS = 15
_OWN_ADDRESSES = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class CommandLine:
    """Implements `Invocation`."""

    caller = Caller(request_id="cli", client=_CLIENT, local=True)

    def __init__(self, args: Namespace, startup: Startup) -> None:
        self.args = args
        self.startup = startup

    @property
    def config(self) -> Config:
        return self.startup.config

    @property
    def plugins(self) -> Sequence[PluginInfo]:
        return self.startup.registry.plugins

    @property
    def hook_order(self) -> Mapping[str, Sequence[str]]:
        return {hook: self.startup.registry.implementers(hook) for hook in HOOKS}

    def host(self) -> "Service":
        from moorage.core.service import Service

        return Service(self.startup)

    @asynccontextmanager
    async def server(self) -> "AsyncIterator[httpx.AsyncClient | None]":
        import httpx

        client = _client(self.config.server)
        try:
            async with client:
                yield client if await _answers(client) else None
        except httpx.TransportError as error:
            raise MoorageError(
                f"The connection to {client.base_url} failed: {str(error) or 'it gave no answer'}.",
                "See whether the server is still running, and read its log.",
            ) from error


def _client(settings: ServerSettings) -> "httpx.AsyncClient":
    import httpx

    host, port = parse_listen(settings.listen)
    address = format_address(_OWN_ADDRESSES.get(host, host), port)
    secure = settings.tls_certificate is not None or os.environ.get("MOORAGE_HOST", "").startswith("https:")
    key = os.environ.get("MOORAGE_API_KEY") or _configured_key(settings)
    return httpx.AsyncClient(
        base_url=f"{'https' if secure else 'http'}://{address}",
        headers={"User-Agent": _CLIENT} | ({"Authorization": f"Bearer {key}"} if key else {}),
        timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
        verify=secure and _trust(settings.tls_certificate),
        trust_env=False,
    )


def _configured_key(settings: ServerSettings) -> str | None:
    """The key file may be for the server's user alone. Then the server, if there is one, asks for a key."""
    from moorage.core.server.keys import configured_keys

    with suppress(ConfigError):
        return next(
            (key.key for key in sorted(configured_keys(settings), key=lambda key: not key.admin)), None
        )
    return None


def _trust(certificate: str | None) -> "ssl.SSLContext":
    """Our own server is known by its certificate, whatever its name; another, as the system knows it."""
    import ssl

    if certificate:
        with suppress(OSError):
            trust = ssl.create_default_context(cafile=certificate)
            trust.check_hostname = False
            trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            return trust
    return ssl.create_default_context()


async def _answers(client: "httpx.AsyncClient") -> bool:
    """Whether a Moorage is there. One that is slow or untrusted is an error, not an absence."""
    import httpx

    try:
        reply = await client.head("/", timeout=_CONNECT_SECONDS)
    except httpx.TransportError as error:
        if isinstance(error, httpx.TimeoutException) or "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise
        return False
    return "server" in reply.headers and reply.headers["server"].startswith("moorage/")
