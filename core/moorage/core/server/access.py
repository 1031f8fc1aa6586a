"""Who is asking, and whether they may. Whatever goes wrong here refuses the request."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network

from msgspec import structs
from starlette.requests import Request

from moorage.core.errors import ConfigError, ForbiddenError, MoorageError, UnauthorizedError
from moorage.core.guards import AUTHENTICATE
from moorage.core.plugins import PluginManager
from moorage.core.serving.access import is_open, with_aliased_models
from moorage.core.serving.containment import run_contained
from moorage.core.serving.host import CoreHost
from moorage.core.types.extensions import Route
from moorage.core.types.requests import Caller
from moorage.core.types.settings import Config

_CLIENT_CHARACTERS = 100
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def check_guards(config: Config, plugins: PluginManager, before: Config | None = None) -> None:
    """Raise unless every guard is running. At a reload, `before` is the config that is in force."""
    if is_open(config, plugins) and before and not is_open(before, plugins):
        remedy = "Put a key back. To run without keys, restart the server."
        raise ConfigError("The config has no API key any more, so it would open the server to all.", remedy)
    if is_open(config, plugins) and config.server.require_key:
        remedy = "Set MOORAGE_API_KEYS to a long random string, or add `api_keys` under [server]."
        raise ConfigError("The config has `require_key`, and there is no API key.", remedy)
    for failed in plugins.installed:
        if failed.problem and failed.distribution != "moorage":  # which hooks it has cannot be known
            cause = failed.problem.message.removesuffix(".")
            raise ConfigError(
                f"{cause}. It may guard requests, so the server does not run without it.",
                f'Mend it, or add "{failed.name}" to `disable` under [plugins].',
            )
    for name in set(config.required_plugins) - set(before.required_plugins if before else ()):
        faults = [problem.message for problem, plugin in plugins.problems.items() if plugin == name]
        if faults or name in config.disabled_plugins:
            cause = " ".join(faults) or f'Plugin "{name}" is disabled.'
            raise ConfigError(
                cause, "It is under `require` in [plugins], so the server does not run without it."
            )
    if config.server.api_keys and not plugins.implementers(AUTHENTICATE):
        raise plugins.missing(AUTHENTICATE, "check the API keys that the config has")


def client_address(request: Request, proxies: Sequence[str]) -> str:
    """Each proxy appends whom it heard from, so the client's is the last that is no trusted proxy's."""
    address = request.client.host if request.client else ""
    hops = ",".join(request.headers.getlist("x-forwarded-for")).split(",") if proxies else []
    with suppress(ValueError):
        while hops and any(ip_address(address) in ip_network(proxy, strict=False) for proxy in proxies):
            address = str(ip_address(hops.pop().strip()))
    return address


async def authenticate(host: CoreHost, request: Request, route: Route | None) -> Caller | None:
    """None for a stranger. On a route that is open to all, one who is refused is only a stranger."""
    address = request.client.host if request.client else ""
    try:
        for plugin in host.plugins.implementers(AUTHENTICATE):
            with host.plugins.blaming(plugin, AUTHENTICATE):
                caller = host.plugins.call(
                    plugin, AUTHENTICATE, host=host, headers=request.headers, address=address
                )
                if inspect.isawaitable(caller):
                    caller = await run_contained(caller, host.config.server.stall_timeout)
                if isinstance(caller, Caller):
                    return with_aliased_models(caller, host.config)
                if caller is not None:
                    raise TypeError(f"it gave a {type(caller).__name__} in place of a Caller")
    except MoorageError:
        if route and route.access == "open":
            return None
        raise
    return Caller(admin=True) if is_open(host.config, host.plugins) else None


def authorize(
    caller: Caller | None, headers: Mapping[str, str], route: Route | None, request_id: str, address: str
) -> Caller:
    """The caller of a request that may go ahead, with all that core knows of it."""
    access = route.access if route else "user"
    if caller is None and access != "open":
        remedy = "Send one as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise UnauthorizedError("The request has no valid API key.", remedy)
    caller = caller or Caller()
    if access != "open" and caller.scope not in ("", route and route.scope):
        raise ForbiddenError(
            f'The key "{caller.key}" is only for {caller.scope}.', "Use one with no `scope`."
        )
    if access == "admin" and not caller.admin:
        raise ForbiddenError(f'The key "{caller.key}" is not an admin key.', "Use one with admin = true.")
    client, trace = headers.get("user-agent", "")[:_CLIENT_CHARACTERS], headers.get("traceparent", "")
    trace = trace if _TRACEPARENT.fullmatch(trace) else ""
    return structs.replace(
        caller, request_id=request_id, client=client, address=address, traceparent=trace, local=False
    )
