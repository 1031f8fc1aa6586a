"""The life of an upstream model: reached at a URL, or started, waited for, measured and ended."""

import asyncio
import math
import os
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import httpx
from msgspec import structs

from moorage import sdk
from moorage.plugins.upstream.client import Client
from moorage.plugins.upstream.memory import Meter
from moorage.plugins.upstream.program import Program
from moorage.plugins.upstream.settings import UpstreamSettings
from moorage.plugins.upstream.usage import estimate_prompt

_POLL_SECONDS = 0.05
_STALL_TIMEOUTS = 10  # a long prompt is read in silence; a runner that only burns CPU time gets as long
_ENGINE_KEYS = ("backend", "context", "kv_cache", "template", "threads", "batch", "projector", "draft")


class RemoteModel(sdk.ExternalModel):
    _client: Client | None = None

    def __init__(self, host: sdk.Host, model: sdk.Model, settings: UpstreamSettings) -> None:
        self._host, self._model, self._settings = host, model, settings
        own, defaults = model.settings, host.config.defaults
        if ignored := [key for key in _ENGINE_KEYS if getattr(own, key) != getattr(defaults, key)]:
            message = (
                f'`{"`, `".join(ignored)}` of model "{model.name}" must be set in the program that serves it.'
            )
            self.warnings = (sdk.Warned("option_overridden", f"{message} Here it has no effect."),)

    async def start(self, devices: Sequence[sdk.Device], environment: Mapping[str, str]) -> sdk.Placement:
        self._connect((self._settings.url or "").strip().rstrip("/").removesuffix("/v1"))
        return structs.replace(
            sdk.UNMEASURED, reasons=("It runs behind a URL, so its memory is unmeasured.",)
        )

    async def serve(self, request: sdk.Request, caller: sdk.Caller) -> AsyncIterator[Any]:
        assert self._client
        try:
            async with aclosing(self._client.serve(request, caller)) as events:
                async for event in events:
                    yield event
        except httpx.RequestError as error:
            raise await self._lost(error) from error
        except RuntimeError as error:  # admitted just as the program died, it finds the client closed
            if not self._client.http.is_closed:
                raise
            raise await self._lost(httpx.ConnectError("it has ended")) from error

    def estimate_prompt(self, request: sdk.Request) -> int:
        return estimate_prompt(request)

    async def close(self) -> None:
        if self._client:
            await self._client.http.aclose()

    def _connect(self, url: str) -> Client:
        name, settings = self._model.name, self._settings
        seconds = _STALL_TIMEOUTS * self._host.config.server.stall_timeout
        self._client = Client(name, url, settings.upstream_model or name, settings.upstream_key, seconds)
        return self._client

    async def _lost(self, error: httpx.RequestError) -> sdk.MoorageError:
        subject = f'The server of model "{self._model.name}"'
        if isinstance(error, httpx.ReadTimeout):
            return sdk.UnavailableError(
                f"{subject} stopped answering.", "If it is slow, raise `stall_timeout`."
            )
        what = (
            "cannot be reached" if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) else "hung up"
        )
        cause = f"{subject} {what}: {str(error).removesuffix('.') or type(error).__name__}."
        return sdk.UnavailableError(cause, "Check that it is running, and read its log.")


class StartedModel(RemoteModel):
    _program: Program | None = None

    def __init__(self, host: sdk.Host, model: sdk.Model, settings: UpstreamSettings) -> None:
        super().__init__(host, model, settings)
        self.memory = settings.memory

    async def start(self, devices: Sequence[sdk.Device], environment: Mapping[str, str]) -> sdk.Placement:
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]

        def filled(text: str) -> str:
            file = self._model.files[0] if self._model.files else ""
            return os.path.expanduser(text).replace("{port}", str(port)).replace("{model}", file)  # noqa: PTH111

        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("MOORAGE_API_KEY")
        }
        variables = {
            **inherited,
            **environment,
            **{name: filled(v) for name, v in self._settings.env.items()},
        }
        client, meter = self._connect(f"http://127.0.0.1:{port}"), Meter(self._host, devices)
        command, folder = [*map(filled, self._settings.arguments)], Path(self._host.config.path or "").parent
        self._program = program = await Program.start(command, variables, folder)
        await self._wait_until_ready(program, client.http)

        self.pid, context = program.pid, await client.context_length()
        placement = await meter.placement(program.resident_bytes(), self.memory, context)
        if len(devices) > 1 and not placement.gpu_layers and not placement.unmeasured:
            message = f'Model "{self._model.name}" runs on the CPU. {placement.reasons[0]}'
            self.warnings = (*self.warnings, sdk.Warned("cpu_fallback", message))
        return placement

    async def wait(self) -> sdk.MoorageError:
        assert self._program
        how = await asyncio.shield(self._program.exited)
        cause = f'The program of model "{self._model.name}" {how}.'
        remedy = "The next request starts it again; the server's log has its last lines."
        return sdk.ChildCrashedError(cause, remedy, log=self._program.log_tail)

    async def close(self) -> None:
        if self._program:
            await self._program.close()
        await super().close()

    async def _wait_until_ready(self, program: Program, http: httpx.AsyncClient) -> None:
        path, seconds = self._settings.ready_path, self._settings.ready_timeout
        try:
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                while not (await asyncio.wait([program.exited], timeout=_POLL_SECONDS))[0]:
                    with suppress(httpx.RequestError):
                        reply = await http.get(path or "/health", timeout=5)
                        if reply.is_success or (path is None and reply.status_code < 500):
                            return
        except TimeoutError:
            raise sdk.ChildTimeoutError(
                f"Its program was not ready after {seconds:g} s.",
                "It must listen on 127.0.0.1:{port}. Check `ready_path`, or raise `ready_timeout`.",
                log=program.log_tail,
            ) from None
        cause = f"Its program {program.exited.result()}."
        raise sdk.ChildCrashedError(cause, "Check its `command`.", log=program.log_tail)

    async def _lost(self, error: httpx.RequestError) -> sdk.MoorageError:
        """A connection breaks a moment before the program's death is known."""
        assert self._program
        exited, _ = await asyncio.wait([self._program.exited], timeout=2)
        return await self.wait() if exited else await super()._lost(error)
