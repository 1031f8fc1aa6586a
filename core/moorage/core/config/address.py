"""Addresses to listen on, and to call."""

import ipaddress
import re

from moorage.core.config.quantities import show_value
from moorage.core.errors import ConfigError

DEFAULT_PORT = 11434

_ADDRESS = re.compile(
    r"(?:https?://)?(?:\[(?P<bracketed>[^\]]+)\]|(?P<host>[\w.-]*))(?::(?P<port>\d{1,5}))?/?",
    re.ASCII | re.IGNORECASE,
)
_PROXIED = re.compile(r"(?P<origin>(?P<scheme>https?)://[^/]+)(?P<path>(?:/[^/?#\s]+)+)/?", re.IGNORECASE)
_SCHEME_PORTS = {"http": 80, "https": 443}
_OWN_ADDRESSES = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def parse_listen(text: str, default_port: int = DEFAULT_PORT) -> tuple[str, int]:
    """Read `HOST:PORT`, `HOST`, `PORT`, `[::1]:PORT` or a URL. `:PORT` means every IPv4 interface.

    Port 0 asks the system for a free one. A URL with a path is a proxy's, and has its scheme's port unless it
    names one. Raises `ConfigError`.
    """
    address = text.strip()
    if proxied := _PROXIED.fullmatch(address):
        address, default_port = proxied["origin"], _SCHEME_PORTS[proxied["scheme"].lower()]
    if _is_ipv6(address):
        return address, default_port
    match = _ADDRESS.fullmatch(f"127.0.0.1:{address}" if address.isdecimal() else address)
    if match and any(match.groups()):
        port = int(match["port"] or default_port)
        if port < 2**16 and (match["bracketed"] is None or _is_ipv6(match["bracketed"])):
            return match["bracketed"] or match["host"] or "0.0.0.0", port
    raise ConfigError(
        f"{show_value(text)} is not an address.",
        f'Write HOST:PORT, as in "127.0.0.1:{default_port}" or "[::1]:{default_port}", or a URL.',
    )


def server_url(text: str, *, has_tls: bool) -> str:
    """The URL by which a client reaches the server at this address, with any proxy's path."""
    address = text.strip()
    host, port = parse_listen(address)
    proxied = _PROXIED.fullmatch(address)
    scheme = "https" if address.lower().startswith("https:") or (has_tls and not proxied) else "http"
    path = proxied["path"] if proxied else ""
    return f"{scheme}://{format_address(_OWN_ADDRESSES.get(host, host), port)}{path}"


def format_address(host: str, port: int) -> str:
    """The inverse of `parse_listen`, and fit for a URL."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
