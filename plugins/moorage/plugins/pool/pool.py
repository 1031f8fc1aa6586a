"""Puts a member's parts together, for as long as the server runs."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.pool import stand_ins, view
from moorage.plugins.pool.directory import Directory
from moorage.plugins.pool.handoff import PATH, Receiver, Sender
from moorage.plugins.pool.local import LocalMember
from moorage.plugins.pool.router import Router
from moorage.plugins.pool.secret import Secret
from moorage.plugins.pool.settings import PoolSettings
from moorage.plugins.pool.store import ValkeyStore
from moorage.sdk import ConfigError, Host, Model, Route, UnavailableError, canonical_name
from moorage.sdk.web import caller_of, json_response


class Pool:
    def __init__(self, host: Host, settings: PoolSettings) -> None:
        secret = Secret(settings.secret or "")
        self.local = LocalMember(host, _advertised(settings.advertise, host.url))
        self.store = ValkeyStore(settings.valkey or "", secret)
        self.directory = Directory(host, self.local, self.store)
        self._sender, self._receiver = Sender(secret, self.local.name), Receiver(host, self.local, secret)
        self.router = Router(host, self.local, self.directory, self._sender, secret)

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Pool"]:
        try:
            async with self.directory.joined():
                yield self
        finally:
            await self._sender.close()

    def routes(self) -> list[Route]:
        return [
            Route(path=view.PATH, handler=self._show),
            Route(path=PATH, handler=self._receiver.receive, methods=("POST",), access="open", uploads=True),
        ]

    def stand_ins(self) -> list[Model]:
        return [stand_ins.stand_in(listing) for listing in self.directory.listings()]

    def stand_in(self, reference: str) -> Model | None:
        listing = stand_ins.find(self.directory.listings(), reference, patterns=True)
        return stand_ins.stand_in(listing) if listing else None

    def refuse_stand_in(self, model: Model) -> None:
        """Requests are handed on before their model is opened, so this mostly answers a plan."""
        if model.details.format == stand_ins.FORMAT:
            name = canonical_name(model.name)
            holders = ", ".join(url for url, report in self.directory.others.items() if name in report.offers)
            cause = f'Model "{model.name}" is not on this member, but on {holders}.'
            raise UnavailableError(cause, "Ask there, or pull the model here.")

    async def _show(self, request: Request) -> Response:
        directory = self.directory
        await directory.refresh()
        states = dict.fromkeys(directory.avoided(), "unknown" if directory.is_degraded else "unreachable")
        states |= dict.fromkeys(directory.gone, "down")
        states[self.local.url] = "degraded" if directory.is_degraded else "up"
        reports = sorted([self.local.report(), *directory.others.values()], key=lambda report: report.url)
        members = [view.member(each, states.get(each.url, "up"), caller_of(request)) for each in reports]
        return json_response(view.PoolView(self.local.name, members))


def _advertised(advertise: str | None, listening: str) -> str:
    """A server that listens on every interface goes by its machine's name."""
    own = urlsplit(listening)
    if not advertise:
        everywhere = own.hostname in ("0.0.0.0", "::")
        return f"{own.scheme}://{socket.gethostname()}:{own.port}" if everywhere else listening
    try:
        if "://" not in advertise:
            advertise = f"{own.scheme}://{advertise}"
            advertise += "" if urlsplit(advertise).port else f":{own.port}"
        if (parts := urlsplit(advertise)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return advertise.rstrip("/")
    except ValueError:
        pass
    raise ConfigError("`advertise` under [plugins.pool] is not an address.", "Write HOST:PORT, or a URL.")
