"""The life of an upstream model: reached at a URL, or started, waited for, measured and ended."""

import asyncio
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import httpx
from msgspec import structs

from moorage import sdk
from moorage.plugins.upstream import wire
from moorage.plugins.upstream.client import Client
from moorage.plugins.upstream.memory import Footprint, Meter
from moorage.plugins.upstream.program import Program
from moorage.plugins.upstream.settings import UpstreamSettings

_POLL_SECONDS = 0.05
_CHECK_SECONDS = 5
"""How often a silent program is asked whether it is well, and how long it has to answer."""
_REMEDY = "Check that it is running, and read its log."
_ENGINE_KEYS = (
    "backend",
    "context",
    "kv_cache",
    "template",
    "threads",
    "batch",
    "projector",
    "draft",
    "pooling",
)


class RemoteModel(sdk.ExternalModel):
    _client: Client | None = None
    _check_path = "/v1/models"
    """Every such server has it, and some run a model to answer /health."""
    _busy_timeouts = 10
    """How many times `stall_timeout` it may be silent over a request, as it may serve one at a time."""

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
        if fault := await self._check():
            raise sdk.UnavailableError(fault, _REMEDY)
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

    async def wait(self) -> sdk.MoorageError:
        """Checks a program that has gone quiet, and gives it up once that has failed for `stall_timeout`."""
        assert self._client
        well_at = time.monotonic()
        while True:
            timeout = self._host.config.server.stall_timeout
            await asyncio.sleep(interval := min(_CHECK_SECONDS, timeout / 4))
            is_quiet = time.monotonic() - self._client.heard_at >= interval
            if is_quiet and self._may_be_busy(well_at):  # unanswered checks would fill its listen backlog
                continue
            fault = await self._check() if is_quiet else None
            if not fault or self._is_working():
                self.problems, well_at = (), time.monotonic()
            elif self._may_be_busy(well_at):
                continue
            elif time.monotonic() - well_at < timeout:
                self.problems = (sdk.Problem(code="model_down", message=fault, remedy=_REMEDY),)
            else:
                return sdk.ChildTimeoutError(
                    f"{fault} That has lasted {time.monotonic() - well_at:.0f} s.", _REMEDY
                )

    async def close(self) -> None:
        if self._client:
            await self._client.http.aclose()

    def _connect(self, url: str) -> Client:
        name, settings = self._model.name, self._settings
        self._client = Client(
            name, url, settings.upstream_model or name, settings.upstream_key, is_new=not settings.url
        )
        return self._client

    async def _check(self) -> str | None:
        """What is wrong with the program, if anything. With no `ready_path`, any answer below 500 will do."""
        assert self._client
        path = self._settings.ready_path
        try:
            status = await self._client.status_of(path or self._check_path, _CHECK_SECONDS)
        except httpx.RequestError as error:
            return self._describe(error)
        is_well = 200 <= status < 300 if path else status < 500
        return (
            None
            if is_well
            else f'The server of model "{self._model.name}" answers {status} to {path or self._check_path}.'
        )

    def _may_be_busy(self, well_at: float) -> bool:
        assert self._client
        limit = self._busy_timeouts * self._host.config.server.stall_timeout
        return bool(self._client.accepted) and time.monotonic() - well_at < limit

    def _is_working(self) -> bool:
        """Whether it is known to be busy with a request, which may keep it from answering another."""
        return False

    def _describe(self, error: httpx.RequestError) -> str:
        is_cut = isinstance(error, httpx.ReadError | httpx.WriteError | httpx.RemoteProtocolError)
        how = str(error).removesuffix(".") or type(error).__name__
        return (
            f'The server of model "{self._model.name}" {"hung up" if is_cut else "cannot be reached"}: {how}.'
        )

    async def _lost(self, error: httpx.RequestError) -> sdk.MoorageError:
        return sdk.UnavailableError(self._describe(error), _REMEDY)


class StartedModel(RemoteModel):
    _program: Program | None = None
    _check_path = "/health"
    _busy_timeouts = 0
    """Its use of the CPU tells whether it is busy."""
    _cpu_seconds = 0.0

    def __init__(self, host: sdk.Host, model: sdk.Model, settings: UpstreamSettings) -> None:
        super().__init__(host, model, settings)
        self.memory = settings.memory

    async def start(self, devices: Sequence[sdk.Device], environment: Mapping[str, str]) -> sdk.Placement:
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]

        def filled(text: str) -> str:
            file = self._model.files[0] if self._model.files else ""
            return os.path.expanduser(text).replace("{port}", str(port)).replace("{model}", file)  # noqa: PTH111

        keys = {each if isinstance(each, str) else each.key for each in self._host.config.server.api_keys}
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("MOORAGE_API_KEY") and value not in keys
        }
        variables = {
            **inherited,
            **environment,
            **{name: filled(v) for name, v in self._settings.env.items()},
        }
        client, meter = self._connect(f"http://127.0.0.1:{port}"), Meter(self._host, devices)
        command, folder = [*map(filled, self._settings.arguments)], Path(self._host.config.path or "").parent
        self._program = program = await Program.start(command, variables, folder)
        await self._wait_until_ready(program)

        self.pid, listed = program.pid, await client.listed_model()
        meta = listed.meta or wire.ModelMeta()
        weights = meta.size or (self._model.size_bytes if self._settings.needs_file else 0)
        seen = Footprint(program.resident_bytes(), self.memory, weights, program.offloaded)
        placement = await meter.placement(seen, listed.max_model_len or meta.n_ctx or 0)
        name, reasons = self._model.name, " ".join(placement.reasons)
        if len(devices) > 1 and not placement.gpu_layers and not placement.unmeasured:
            message = f'Model "{name}" runs on the CPU, wholly or in part. {reasons}'
            self.warnings = (*self.warnings, sdk.Warned("cpu_fallback", message))
        elif self._model.settings.placement == "gpu" and not program.offloaded:
            message = f'Model "{name}" uses its GPUs, but whether it is wholly on them is unknown.'
            self.warnings = (*self.warnings, sdk.Warned("placement_unknown", message))
        return placement

    async def wait(self) -> sdk.MoorageError:
        assert self._program
        stalled = asyncio.ensure_future(super().wait())
        try:
            await asyncio.wait([stalled, self._program.exited], return_when=asyncio.FIRST_COMPLETED)
            return self._exit_error() if self._program.exited.done() else stalled.result()
        finally:
            stalled.cancel()

    def _exit_error(self) -> sdk.MoorageError:
        assert self._program
        cause = f'The program of model "{self._model.name}" {self._program.exited.result()}.'
        remedy = "The next request starts it again; the server's log has its last lines."
        return sdk.ChildCrashedError(cause, remedy, log=self._program.log_tail)

    def _is_working(self) -> bool:
        assert self._program and self._client
        before, self._cpu_seconds = self._cpu_seconds, self._program.cpu_seconds()
        return bool(self._client.accepted) and self._cpu_seconds > before

    async def close(self) -> None:
        if self._program:
            await self._program.close()
        await super().close()

    async def _wait_until_ready(self, program: Program) -> None:
        seconds = self._settings.ready_timeout
        try:
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                while not (await asyncio.wait([program.exited], timeout=_POLL_SECONDS))[0]:
                    if not await self._check():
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
        return self._exit_error() if exited else await super()._lost(error)
