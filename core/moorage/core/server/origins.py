"""Keeps a web page from driving the server through its visitor's browser."""

import ipaddress
import socket
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from moorage.core.errors import ForbiddenError
from moorage.core.types.settings import ServerSettings

_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")
_LOCAL_PAGES = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
_APP_SCHEMES = ("app", "file", "tauri", "vscode-webview", "vscode-file")


class Cors(CORSMiddleware):
    """Asks about each origin anew, so that a reloaded config applies."""

    def __init__(self, app: ASGIApp, settings: Callable[[], ServerSettings]) -> None:
        exposed = [
            "X-Moorage-Member",
            "X-Moorage-Placement",
            "X-Moorage-Warning",
            "X-Request-Id",
            "Retry-After",
        ]
        super().__init__(
            app, allow_methods=["*"], allow_headers=["*"], allow_private_network=True, expose_headers=exposed
        )
        self._settings = settings

    def is_allowed_origin(self, origin: str) -> bool:
        return _origin_allowed(origin, self._settings())


def check_sender(headers: Mapping[str, str], settings: ServerSettings, *, on_loopback: bool) -> None:
    """A foreign Host on loopback is DNS rebinding; a foreign Origin is another site's script."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if on_loopback and not _host_allowed(_split(f"//{host}")[1], settings):
        raise ForbiddenError(
            f"This server does not answer to the name {host!r}.",
            "If a proxy or tunnel of yours sends it, add it to `hosts` under [server] in the config.",
        )
    if origin and origin.partition("://")[2] != host and not _origin_allowed(origin, settings):
        raise ForbiddenError(
            f"Pages from {origin!r} may not use this server.",
            "If the page is yours, add it to `origins` under [server] in the config.",
        )


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host.partition("%")[0]).is_loopback


def _host_allowed(name: str | None, settings: ServerSettings) -> bool:
    if name is None:
        return False
    if name in ("", "localhost", socket.gethostname().lower()) or name.endswith(_LOCAL_SUFFIXES):
        return True
    try:
        return not ipaddress.ip_address(name).is_global
    except ValueError:
        return any(fnmatchcase(name, pattern.lower()) for pattern in settings.hosts)


def _origin_allowed(origin: str, settings: ServerSettings) -> bool:
    scheme, name = _split(origin)
    if scheme in _APP_SCHEMES or (scheme in ("http", "https") and name in _LOCAL_PAGES):
        return True
    return any(fnmatchcase(origin.lower(), pattern.lower().rstrip("/")) for pattern in settings.origins)


def _split(url: str) -> tuple[str, str | None]:
    """The scheme and the host's name, which is None if it is malformed."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "", None
    return parts.scheme, parts.hostname or ""
