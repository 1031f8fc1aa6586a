"""Rebuilds a loaded model's context beside its weights."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from moorage.core.errors import OutOfMemoryError
from moorage.core.inventory.machine import Machine
from moorage.core.logs import log
from moorage.core.placing.checks import draw
from moorage.core.placing.choice import with_reserve
from moorage.core.runner.messages import DryRun, Measured, Resize
from moorage.core.service.berth import Berth
from moorage.core.types.status import ContextResized, Observation

_STEP = 256


class Growth:
    def __init__(
        self, machine: Machine, memory: asyncio.Lock, observe: Callable[[Observation], None]
    ) -> None:
        self._machine = machine
        self._memory = memory
        self._observe = observe

    async def grow(self, berth: Berth, needed: int, cause: str, patience: float) -> bool:
        """Say whether the context now holds `needed`.

        The wait for running replies lasts `patience` seconds at most, ends if the caller leaves, and holds
        up no other model. Once it is over, the resize outlives its caller, as a load does.
        """
        async with berth.resizing:
            if berth.placement.context < needed:
                async with aclosing(self._fitting(berth, needed, cause)) as contexts:
                    worth_waiting = await anext(contexts, None)
                if worth_waiting:
                    async with berth.runner.paused(patience):
                        await asyncio.shield(self._resize(berth, needed, cause))
        return berth.placement.context >= needed

    async def _resize(self, berth: Berth, needed: int, cause: str) -> None:
        async with (
            berth.runner.paused(),
            self._memory,
            aclosing(self._fitting(berth, needed, cause)) as contexts,
        ):
            async for context in contexts:
                with suppress(OutOfMemoryError):
                    before, name = berth.placement.context, berth.model.name
                    berth.record((await berth.runner.manage(Resize(context), Measured)).placement)
                    log.info("context_resized", model=name, cause=cause, before=before, context=context)
                    self._observe(ContextResized(model=name, cause=cause, placement=berth.placement))
                    return

    async def _fitting(self, berth: Berth, needed: int, cause: str) -> AsyncGenerator[int, None]:
        """Sizes that fit in what is free now. A prompt gets a power of two, so that it seldom asks again."""
        ample = min(1 << (needed - 1).bit_length(), berth.max_context)
        snug = min(-(-needed // _STEP) * _STEP, berth.max_context)
        devices = (await self._machine.refresh()).devices
        held = draw(berth.placement.bytes_by_device, devices)
        room = {device.id: device.free_bytes + held.get(device.id, 0) for device in devices}
        for context in dict.fromkeys([ample, snug] if cause == "prompt" else [snug]):
            sizes = (await berth.runner.manage(DryRun(context), Measured)).placement.bytes_by_device
            need = with_reserve(draw(sizes, devices), berth.model.settings.reserve)
            if context > berth.placement.context and all(size <= room.get(d, 0) for d, size in need.items()):
                yield context
