"""Sends each request through the proxy that the environment names for it.

httpx's own reading of those variables fails on an IPv6 range in `NO_PROXY`, takes an IPv4 range for a single
address, and fails on any proxy that it cannot use, even one that no request would pass through.
"""

import asyncio
import contextlib
import ipaddress
import re
import ssl
from urllib.parse import urlsplit
from urllib.request import getproxies

import httpx
from socksio import SOCKSError

from moorage.sdk import ConfigError


class ProxyTransport(httpx.AsyncBaseTransport):
    def __init__(self, trust: ssl.SSLContext) -> None:
        self._trust, self._variables = trust, getproxies()
        self._transports: dict[str | None, httpx.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if (scheme := proxy_scheme(request.url, self._variables)) is None:
            return await self._transport(None).handle_async_request(request)
        proxy, limits = f"the proxy in {scheme.upper()}_PROXY", request.extensions["timeout"]
        try:
            # httpcore sets no limit on a SOCKS handshake.
            async with asyncio.timeout(limits["read"] and limits["connect"] + limits["read"]):
                return await self._transport(scheme).handle_async_request(request)
        except TimeoutError as error:
            raise httpx.ConnectTimeout(f"{proxy} stopped answering") from error
        except (httpx.ConnectError, SOCKSError) as error:
            raise httpx.ConnectError(f"no connection was made through {proxy}: {error}") from error

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    def _transport(self, scheme: str | None) -> httpx.AsyncHTTPTransport:
        if scheme not in self._transports:
            proxy = _parse_proxy(scheme, self._variables[scheme]) if scheme else None
            self._transports[scheme] = httpx.AsyncHTTPTransport(verify=self._trust, proxy=proxy)
        return self._transports[scheme]


def proxy_scheme(url: httpx.URL, variables: dict[str, str]) -> str | None:
    """The key in `variables` of the proxy for `url`, or None to connect directly."""
    if any(_matches(entry, url) for entry in re.findall(r"[^,;\s]+", variables.get("no", "").lower())):
        return None
    return next((scheme for scheme in (url.scheme, "all") if variables.get(scheme)), None)


def _matches(entry: str, url: httpx.URL) -> bool:
    """An entry is `*`, a range, or an address or a domain with perhaps a port. Any other matches nothing."""
    with contextlib.suppress(ValueError):
        network = ipaddress.ip_network(re.sub(r"[][]", "", entry), strict=False)
        if "]:" not in entry:
            return ipaddress.ip_address(url.host) in network
    try:
        parts = urlsplit(entry if "://" in entry else f"//{entry}")
        is_port = parts.port in (None, url.port or {"http": 80, "https": 443}.get(url.scheme))
    except ValueError:
        return False
    domain = (parts.hostname or "").lstrip("*").strip(".")
    is_host = bool(domain) and f".{url.host.rstrip('.')}".endswith(f".{domain}")
    return entry == "*" or (is_host and is_port and parts.scheme in ("", url.scheme))


def _parse_proxy(scheme: str, address: str) -> httpx.Proxy:
    """The error leaves the address out, since it may hold a password."""
    address = re.sub(r"(?i)^socks://", "socks5://", address.strip())  # as GNOME writes it
    try:
        return httpx.Proxy(address if "://" in address else f"http://{address}")
    except (ValueError, httpx.InvalidURL):
        raise ConfigError(
            f"{scheme.upper()}_PROXY does not name a proxy that Moorage can use.",
            "Write it as http://HOST:PORT, https://HOST:PORT or socks5://HOST:PORT.",
        ) from None
