"""Pulls the models that the config names and this machine lacks."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import structs

from moorage.core.errors import MoorageError, Problem, describe, notice
from moorage.core.logs import log
from moorage.core.plugins import PLUGIN_FAULTS
from moorage.core.scheduler import backoff_seconds
from moorage.core.serving.access import SERVER
from moorage.core.serving.host import CoreHost
from moorage.core.serving.resolver import Resolver
from moorage.core.types.models import Progress
from moorage.core.types.settings import Config

_LONGEST_WAIT_SECONDS = 300
_OPERATOR = structs.replace(SERVER, local=True)
"""The config is trusted as the command line is, so `pull_hosts` does not bind it."""


class Puller:
    """Pulls one model at a time, in the background. It never updates or replaces a model that is there."""

    def __init__(self, host: CoreHost, on_tried: Callable[[list[str]], None]) -> None:
        """`on_tried` is given the tables that a pull was for, once it has succeeded or first failed."""
        self._host, self._on_tried = host, on_tried
        self._tables: dict[str, list[str]] = {}
        """By reference: the tables that need it."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._problems: dict[str, Problem] = {}
        self._turn = asyncio.Lock()

    async def start(self) -> None:
        """Follow the config in force. A pull that is under way goes on, and one that failed starts anew."""
        host = self._host
        needed = _references(host.config, Resolver(host.config, host.plugins, host.runtime.unset).source_of)
        self._tables = {each: tables for each, tables in needed.items() if await self._is_absent(each)}
        self._stop(each for each in self._tasks if each not in self._tables or not self._is_pulling(each))
        for reference in self._tables:
            if reference not in self._tasks:
                self._report_progress(reference, Progress(status="waiting for its turn"))
                self._tasks[reference] = self._host.runtime.spawn(self._keep_trying(reference))

    def holds_up(self, table: str) -> bool:
        return any(table in tables and self._is_pulling(each) for each, tables in self._tables.items())

    def close(self) -> None:
        self._stop(self._tasks)

    def _is_pulling(self, reference: str) -> bool:
        return reference in self._problems and self._problems[reference].code == "pulling"

    def _stop(self, references: Iterable[str]) -> None:
        for reference in list(references):
            self._tasks.pop(reference).cancel()
            self._report(reference, None)

    async def _keep_trying(self, reference: str) -> None:
        """After a refusal, it only looks whether someone else has pulled the model."""
        may_succeed = True
        for failures in itertools.count(1):
            try:
                async with self._turn:
                    if not await self._is_absent(reference):
                        break
                    if may_succeed:
                        await self._pull(reference)
                        break
            except Exception as error:
                may_succeed = _may_pass(error)
                self._report_failure(reference, error, may_succeed)
            if failures == 1:
                self._on_tried(self._tables[reference])
            await asyncio.sleep(backoff_seconds(failures, _LONGEST_WAIT_SECONDS))
        await self._host.models()  # which finds that it is no longer missing
        self._report(reference, None)
        self._on_tried(self._tables[reference])

    async def _pull(self, reference: str) -> None:
        log.info("pull_started", source=reference, models=self._tables[reference])
        logged = set()
        async for step in self._host.fetch(reference, _OPERATOR):
            self._report_progress(reference, step)
            if step.status not in logged:
                logged.add(step.status)
                log.info("pull_step", source=reference, status=step.status)
        log.info("pull_ended", source=reference)

    async def _is_absent(self, reference: str) -> bool:
        """A model that is damaged is not: a pull would put a stranger's model in the place of one's own."""
        given = {"config": self._host.config, "reference": reference, "allow_paths": True}
        try:
            return not await asyncio.to_thread(
                self._host.plugins.call_first, "moorage_resolve_model", **given
            )
        except PLUGIN_FAULTS:
            return False

    def _report_progress(self, reference: str, step: Progress) -> None:
        share = f", {step.completed / step.total:.0%}" if step.total else ""
        message = f'"{reference}" is in the config, and is being pulled: {step.status}{share}.'
        self._report(reference, notice("pulling", message, "Wait for it."))

    def _report_failure(self, reference: str, error: Exception, is_retried: bool) -> None:
        log.error("pull_failed", source=reference, error=describe(error))
        cause, remedy = getattr(error, "cause", describe(error)), getattr(error, "remedy", "")
        then = "It is tried again." if is_retried else "A reload tries it again."
        message = f'"{reference}" is in the config, and could not be pulled. {cause}'
        self._report(
            reference, Problem(code="pull_failed", message=message, remedy=f"{remedy} {then}".strip())
        )

    def _report(self, reference: str, problem: Problem | None) -> None:
        if problem:
            self._problems[reference] = structs.replace(problem, model=self._tables[reference][0])
        else:
            self._problems.pop(reference, None)
        self._host.problems["pull"] = list(self._problems.values())


def _may_pass(error: Exception) -> bool:
    """Whether the fault lies with the network, the source or the disk, and not with what was asked for."""
    status = int(error.details.get("status", error.status)) if isinstance(error, MoorageError) else 0
    return status == 429 or status > 500


def _references(config: Config, source_of: Callable[[str], str]) -> dict[str, list[str]]:
    """The names that the tables' models and drafts could be pulled by, those of preloaded models first."""
    tables = config.models if config.server.pull_models else {}
    references: dict[str, list[str]] = {}
    for name in sorted(tables, key=lambda name: not tables[name].preload):
        for reference in map(source_of, filter(None, (name, tables[name].draft))):
            if not Path(reference).is_absolute():
                references.setdefault(reference, []).append(name)
    return references
