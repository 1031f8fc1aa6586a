"""Pulls that the server carries on by itself, so that a page can leave one and find it again."""

import asyncio
from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from moorage.plugins.control.wire import Named
from moorage.sdk import Caller, Host, MoorageError, Progress, Route, canonical_name, log
from moorage.sdk.web import Exchange, json_response, json_route

_PATH = "/moorage/pulls"
_ENDED_KEPT = 20


class Pull(Struct, kw_only=True):
    model: str
    state: Literal["running", "succeeded", "failed", "cancelled"] = "running"
    progress: Progress | None = None
    warnings: list[str] = []
    error: str = ""


class BackgroundPulls:
    """Each route answers with all the pulls, the oldest first."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._pulls: dict[str, tuple[Pull, asyncio.Task[None]]] = {}

    def routes(self) -> list[Route]:
        return [
            Route(path=_PATH, handler=self._list, access="admin"),
            json_route(self._host, _PATH, self._start, access="admin", body=Named),
            json_route(self._host, _PATH, self._remove, method="DELETE", access="admin", body=Named),
        ]

    async def _list(self, _: object = None) -> Response:
        return json_response({"pulls": [pull for pull, _ in self._pulls.values()]})

    async def _start(self, exchange: Exchange) -> Response:
        pull = Pull(model=exchange.read(Named).model)
        name = canonical_name(pull.model)
        ended = [each for each, (_, task) in self._pulls.items() if task.done()]
        if name not in self._pulls or name in ended:
            for old in ended[:-_ENDED_KEPT]:
                del self._pulls[old]
            self._pulls[name] = pull, asyncio.create_task(self._follow(pull, exchange.caller))
        return await self._list()

    async def _remove(self, exchange: Exchange) -> Response:
        """Cancel a pull that is running, or forget one that has ended."""
        name = canonical_name(exchange.read(Named).model)
        pull, task = self._pulls.get(name, (None, None))
        if pull and task and task.cancel():
            pull.state = "cancelled"
            await asyncio.wait([task])
        else:
            self._pulls.pop(name, None)
        return await self._list()

    async def _follow(self, pull: Pull, caller: Caller) -> None:
        try:
            async for step in self._host.fetch(pull.model, caller):
                if step.status.startswith("warning: "):
                    pull.warnings.append(step.status.removeprefix("warning: "))
                else:
                    pull.progress = step
        except MoorageError as error:
            pull.state, pull.error = "failed", str(error)
        except Exception:
            log.exception("pull_failed", model=pull.model)
            pull.state, pull.error = "failed", "The server failed while pulling. Its log has the cause."
        else:
            pull.state = "succeeded"
