"""Takes the user's name from a header that a reverse proxy sets, once that has signed them in.

The proxy must replace any such header that a client sends. Requests without it need an API key.
"""

from collections.abc import Mapping
from ipaddress import ip_address, ip_network

from moorage import sdk


class Settings(sdk.Settings, frozen=True, kw_only=True):
    header: str = "X-Forwarded-User"
    proxies: tuple[str, ...] = ()
    """The addresses or networks that are believed. Anyone else could write the header."""
    admins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for network in self.proxies:
            ip_network(network)


manifest = sdk.Manifest(requires=">=0.2", settings=Settings)


@sdk.hookimpl
def moorage_authenticate(host: sdk.Host, headers: Mapping[str, str], address: str) -> sdk.Caller | None:
    settings = host.config.plugin_settings("header-auth", Settings)
    if not (user := headers.get(settings.header)):
        return None
    if not any(ip_address(address) in ip_network(network) for network in settings.proxies):
        raise sdk.UnauthorizedError(
            f"{settings.header} came from {address}, which is not a trusted proxy.",
            "Go through the proxy, or add its address to `proxies` under [plugins.header-auth].",
        )
    # The prefix keeps a user from sharing the quota and the cache of an API key with the same name.
    return sdk.Caller(key=f"user:{user}", admin=user in settings.admins)
