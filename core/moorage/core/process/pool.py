"""Starts children, and keeps a spare one so that a load waits for no interpreter."""

import asyncio

from moorage.core.logs import log
from moorage.core.process.child import Child
from moorage.core.types.settings import Config

_RESTOCK_SECONDS = 3.0  # so that the next spare's imports take no core from the load that used the last
_RETRY_SECONDS = 60.0


class ChildPool:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._spare: Child | None = None
        self._due: asyncio.TimerHandle | None = None
        """Set while the spare is missing, and the next has yet to be started."""
        self._restocking: asyncio.Task[None] | None = None

    async def take(self) -> Child:
        """A child for the caller to keep and close: the spare, if there is one."""
        if self._restocking:
            await asyncio.wait([self._restocking])
        spare, self._spare = self._spare, None
        if spare is None:
            return await Child.spawn(self.config, spare=True)
        self.keep_spare(after=_RESTOCK_SECONDS)
        if not spare.alive:
            spare.kill()
            return await Child.spawn(self.config, spare=True)
        spare.config = self.config
        return spare

    async def give_back(self, child: Child) -> None:
        """Return what `take` gave, if it has been asked nothing."""
        if self._due is None:
            await child.close()
        else:
            self._due.cancel()
            self._spare, self._due = child, None

    def keep_spare(self, after: float = 0) -> None:
        self._due = asyncio.get_running_loop().call_later(after, self._restock)

    def hasten_spare(self) -> None:
        """A model has left, so another may be wanted soon, and no core is needed for the last."""
        if self._due is not None:
            self._due.cancel()
            self._restock()

    async def close(self) -> None:
        if self._restocking:
            self._restocking.cancel()
            await asyncio.wait([self._restocking])
        if self._due is not None:
            self._due.cancel()
        spare, self._spare, self._due = self._spare, None, None
        if spare:
            await spare.close()

    def _restock(self) -> None:
        async def spawn() -> None:
            try:
                self._spare = await Child.spawn(self.config, spare=True)
            except OSError as error:
                log.warning("spare_child_failed", error=str(error), effect="the next load may be slower")
                self.keep_spare(after=_RETRY_SECONDS)

        self._due, self._restocking = None, asyncio.create_task(spawn())
