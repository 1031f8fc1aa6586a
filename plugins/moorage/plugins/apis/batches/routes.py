"""Which handler serves which path. Nothing else is imported or opened until there are batches."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.apis.anthropic.errors import error_response as anthropic_error
from moorage.plugins.apis.batches.settings import BatchSettings
from moorage.plugins.apis.batches.wire import BatchBody, MessageBatchBody
from moorage.plugins.apis.openai.errors import error_response as openai_error
from moorage.sdk import Host, Route
from moorage.sdk.web import Exchange, json_route

if TYPE_CHECKING:
    from moorage.plugins.apis.batches.worker import Worker


class Endpoints:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._worker: Worker | None = None

    def routes(self) -> list[Route]:
        def route(method: str, path: str, handler: str, *, uploads: bool = False) -> Route:
            is_anthropic = handler.startswith("anthropic")
            return Route(
                path=path,
                methods=(method,),
                handler=partial(self._handle, handler),
                on_error=anthropic_error if is_anthropic else openai_error,
                uploads=uploads,
                body=MessageBatchBody if is_anthropic and uploads else None,
            )

        create = partial(self._handle, "openai.create")
        return [
            route("POST", "/v1/files", "files.upload", uploads=True),
            route("GET", "/v1/files", "files.list_all"),
            route("GET", "/v1/files/{id}", "files.retrieve"),
            route("GET", "/v1/files/{id}/content", "files.content"),
            route("DELETE", "/v1/files/{id}", "files.delete"),
            json_route(self._host, "/v1/batches", create, on_error=openai_error, body=BatchBody),
            route("GET", "/v1/batches", "openai.list_all"),
            route("GET", "/v1/batches/{id}", "openai.retrieve"),
            route("POST", "/v1/batches/{id}/cancel", "openai.cancel"),
            route("POST", "/v1/messages/batches", "anthropic.create", uploads=True),
            route("GET", "/v1/messages/batches", "anthropic.list_all"),
            route("GET", "/v1/messages/batches/{id}", "anthropic.retrieve"),
            route("GET", "/v1/messages/batches/{id}/results", "anthropic.results"),
            route("POST", "/v1/messages/batches/{id}/cancel", "anthropic.cancel"),
            route("DELETE", "/v1/messages/batches/{id}", "anthropic.delete"),
        ]

    def resume(self) -> None:
        if BatchSettings.path(self._host.config).exists():
            self._start()

    async def close(self) -> None:
        if self._worker:
            await self._worker.close()

    def _start(self) -> "Worker":
        from moorage.plugins.apis.batches.worker import Worker

        self._worker = self._worker or Worker(self._host)
        return self._worker

    async def _handle(self, handler: str, request: Request | Exchange) -> Response:
        module, name = handler.split(".")
        response: Response = await getattr(import_module(f"{__package__}.{module}"), name)(
            self._start(), request
        )
        return response
