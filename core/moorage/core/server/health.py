"""`/live`, `/ready` and `/health`. Anyone may ask; what names paths and models needs a key."""

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from moorage.core.server.preloads import Preloader
from moorage.core.serving.host import CoreHost
from moorage.core.types.extensions import Route
from moorage.core.types.hardware import has_fault


class Health:
    def __init__(self, host: CoreHost, preloader: Preloader) -> None:
        self._host, self._preloader = host, preloader
        self.probes = [
            Route(path="/live", handler=self._live, access="open"),
            Route(path="/ready", handler=self._ready, access="open"),
        ]
        health = (Route(path=path, handler=self._health, access="open") for path in ("/health", "/v1/health"))
        self.routes = [*self.probes, *health]

    async def _live(self, _: Request) -> Response:
        return JSONResponse({"status": "live"})

    async def _ready(self, _: Request) -> Response:
        problems = self._host.problems
        obstacles = {
            "draining": "draining" in problems,
            "starting": not self._host.has_inventory,
            "model_down": (self._preloader.down and problems.get("preload")) or self._preloader.stalled(),
            "preloading": self._preloader.down,
        }
        status = next((name for name, stands in obstacles.items() if stands), "ready")
        return JSONResponse({"status": status}, 200 if status == "ready" else 503)

    async def _health(self, request: Request) -> Response:
        await self._host.devices_known()
        problems, caller = self._host.all_problems(request.state.caller), request.state.identity
        shown = msgspec.to_builtins(problems) if caller and not caller.scope else ()
        return JSONResponse({"status": "degraded" if has_fault(problems) else "ok", "problems": shown})
