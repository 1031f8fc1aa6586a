"""Whether members answer at the addresses that they advertise, this one included."""

import asyncio
from collections.abc import Mapping

from moorage.plugins.pool.handoff import Sender, UnreachableError


class Reachability:
    """A member is probed when it starts. One that fails a probe or a request is probed until it answers."""

    def __init__(self, sender: Sender) -> None:
        self.failures: dict[str, str] = {}
        """By URL, why a member did not answer."""
        self._sender = sender
        self._processes: Mapping[str, int] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}

    def check(self, processes: Mapping[str, int]) -> None:
        """Start the probes that are due. `processes` has the `Report.process` of each member, by URL."""
        self.failures = {url: cause for url, cause in self.failures.items() if url in processes}
        self._probes = {url: task for url, task in self._probes.items() if not task.done()}
        for url, process in processes.items():
            if url not in self._probes and (url in self.failures or process != self._processes.get(url)):
                self._probes[url] = asyncio.create_task(self._probe(url))
        self._processes = processes

    async def close(self) -> None:
        for task in self._probes.values():
            task.cancel()
        await asyncio.gather(*self._probes.values(), return_exceptions=True)

    async def _probe(self, url: str) -> None:
        try:
            await self._sender.probe(url)
            self.failures.pop(url, None)
        except UnreachableError as error:
            self.failures[url] = str(error)
