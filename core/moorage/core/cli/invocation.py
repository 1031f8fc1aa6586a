"""What a command is given: its arguments, the settings, and a host or a running server to work with."""

import os
from argparse import Namespace
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from moorage.core import VERSION
from moorage.core.config.address import server_url
from moorage.core.config.conflicts import is_sendable
from moorage.core.config.document import Key
from moorage.core.config.keys import with_key_file
from moorage.core.config.loading import Startup, default_path
from moorage.core.config.tables import File
from moorage.core.errors import ConfigError, MoorageError, Problem
from moorage.core.launch import import_without
from moorage.core.plugins import HOOKS
from moorage.core.server.preflight import start_problems
from moorage.core.types.extensions import Route
from moorage.core.types.host import Host
from moorage.core.types.requests import Caller
from moorage.core.types.settings import ApiKey, Config

if TYPE_CHECKING:
    import ssl

    import httpx

    from moorage.core.serving.host import CoreHost

_CLIENT = f"moorage/{VERSION}"
_CONNECT_SECONDS = 15
_SERVER_ONLY = (
    "listen",
    "api_keys",
    "api_keys_file",
    "tls_certificate",
    "tls_key",
    "hosts",
    "origins",
    "trusted_proxies",
)


class CommandLine:
    """Implements `Invocation`."""

    caller = Caller(request_id="cli", client=_CLIENT, local=True, admin=True)
    config_layout = File

    def __init__(self, args: Namespace, startup: Startup) -> None:
        self.args, self.startup = args, startup
        self.plugins, self.manifests = startup.plugins.installed, startup.plugins.manifests
        self.hook_order = {hook: startup.plugins.implementers(hook) for hook in HOOKS}

    @property
    def default_config_path(self) -> str:
        return str(default_path())

    def start_problems(self, *, running: bool) -> Iterable[Problem]:
        return start_problems(self.config, running=running)

    @property
    def config(self) -> Config:
        self.startup.require(_is_shared)
        return self.startup.config

    def host(self) -> "CoreHost":
        from moorage.core.serving.host import CoreHost

        self.startup.require(_is_shared)
        return CoreHost(self.startup)

    def routes(self, host: Host, plugin: str) -> Sequence[Route]:
        return self.startup.plugins.call(plugin, "moorage_register_routes", host=host) or ()

    @asynccontextmanager
    async def server(self) -> "AsyncIterator[httpx.AsyncClient | None]":
        import httpx

        self.startup.require(lambda key: key == ("server", "listen") and not os.environ.get("MOORAGE_HOST"))
        client = _client(self.startup.config)
        try:
            async with client:
                yield client if await _answers(client) else None
        except httpx.TransportError as error:
            raise MoorageError(
                f"The connection to {client.base_url} failed: {str(error) or 'it gave no answer'}.",
                "See whether the server is still running, and read its log.",
            ) from error


def _is_shared(key: Key) -> bool:
    """Whether any command may use the setting. A model's own are required when that model is resolved."""
    return key[0] != "models" and key[:2] not in [("server", name) for name in _SERVER_ONLY]


def _client(config: Config) -> "httpx.AsyncClient":
    import httpx

    import_without("httpcore", "h2")  # it imports that again for a connection that needs it
    settings = config.server
    url = server_url(settings.listen, has_tls=settings.tls_certificate is not None)
    key = os.environ.get("MOORAGE_API_KEY", "").strip() or _configured_key(config)
    if key and not is_sendable(key):
        raise ConfigError("MOORAGE_API_KEY has a character that no key has.", "Look for a stray quote in it.")
    return httpx.AsyncClient(
        base_url=url,
        headers={"User-Agent": _CLIENT} | ({"Authorization": f"Bearer {key}"} if key else {}),
        timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
        verify=url.startswith("https:") and _trust(settings.tls_certificate),
        trust_env=False,
    )


def _configured_key(config: Config) -> str | None:
    """The key that may do most. The key file may be readable by the server's user alone."""
    with suppress(ConfigError):
        config = with_key_file(config)
    keys = [ApiKey(key=key, admin=True) if isinstance(key, str) else key for key in config.server.api_keys]
    return max(keys, key=lambda key: (key.admin, not key.scope)).key if keys else None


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
    return "x-moorage-version" in reply.headers or str(reply.headers.get("server")).startswith("moorage/")
