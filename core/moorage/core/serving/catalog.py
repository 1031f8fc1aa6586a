"""Gets a caller the model that it names, if it may have it: resolved, prepared, previewed or fetched."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from msgspec import structs

from moorage.core.errors import ForbiddenError, MoorageError, NotFoundError, UnavailableError
from moorage.core.serving.access import hiding_folders, without_folders
from moorage.core.serving.fetches import Fetches
from moorage.core.serving.resolver import Resolver
from moorage.core.serving.runtime import Runtime
from moorage.core.types.host import Host
from moorage.core.types.models import Model, Progress
from moorage.core.types.requests import Caller, canonical_name


class Catalog:
    def __init__(self, host: Host, runtime: Runtime) -> None:
        self.fetches = Fetches()
        self._host, self._runtime, self._plugins = host, runtime, runtime.plugins

    @property
    def resolver(self) -> Resolver:
        return Resolver(self._runtime.config, self._plugins, self._runtime.unset)

    async def resolve(self, reference: str, caller: Caller) -> Model:
        """A caller who is kept to some models learns nothing of the others, not even whether they exist."""
        try:
            model = await asyncio.to_thread(self.resolver.resolve, reference, caller)
            if caller.may_use(model.name):
                return structs.replace(model, problems=without_folders(model.problems, caller))
        except MoorageError:
            if caller.may_use(reference):
                raise
        allowed = ", ".join(caller.models or ()) or "none"
        cause = f'"{caller.key}" may not use model "{reference[:200]}".'
        raise ForbiddenError(cause, f"The models that it may use are: {allowed}.")

    async def loadable(
        self, reference: str, caller: Caller, report: Callable[[Progress], None] = lambda _: None
    ) -> Model:
        """The model, with files that an engine can load. Preparing those outlives the caller."""
        with hiding_folders(caller):
            try:
                model = await self.resolve(reference, caller)
            except NotFoundError as error:
                if _fetch_key(self.resolver.source_of(reference), local=True) not in self.fetches:
                    raise
                cause, remedy = f'Model "{reference}" is being pulled.', "/health shows the progress."
                raise UnavailableError(cause, remedy, retry_after=10) from error
            if work := self._prepare(model, None, report):
                prepared = await asyncio.shield(self._runtime.spawn(_awaited(work), caller.request_id))
                made = (ascii(file) for file in prepared.files if file not in model.files)
                return structs.replace(prepared, stamps=(*model.stamps, *made))
            return model

    async def plannable(self, reference: str, caller: Caller, folder: str) -> Model:
        """The model, or a stand-in for it in `folder` that survives a dry run."""
        try:
            model = await self.resolve(reference, caller)
        except NotFoundError:
            source = self._source(reference, caller)
            preview = self._plugins.call_first("moorage_preview_model", **source, folder=folder)
            if preview is None:
                raise
            model = structs.replace(await preview, settings=self.resolver.settings_for(reference))
        work = self._prepare(model, folder, lambda _: None)
        return await work if work else model

    def fetch(self, reference: str, caller: Caller) -> AsyncIterator[Progress]:
        source = self._source(reference, caller)

        def start() -> AsyncIterator[Progress]:
            steps: AsyncIterator[Progress] | None = self._plugins.call_first("moorage_fetch_model", **source)
            if steps is None:
                missing = self._plugins.missing("moorage_fetch_model", f'fetch "{source["reference"]}"')
                raise NotFoundError(missing.cause, f"Check its spelling. {missing.remedy}")
            return steps

        return self.fetches.join(_fetch_key(source["reference"], local=caller.local), start)

    def _prepare(
        self, model: Model, folder: str | None, report: Callable[[Progress], None]
    ) -> Awaitable[Model] | None:
        given = {"host": self._host, "model": model, "report": report, "folder": folder}
        work: Awaitable[Model] | None = self._plugins.call_first("moorage_prepare_model", **given)
        return work

    def _source(self, reference: str, caller: Caller) -> dict[str, Any]:
        """What a plugin is told in order to fetch `reference`."""
        allowed = None if caller.local else self._runtime.config.server.pull_hosts
        return {"host": self._host, "reference": self.resolver.source_of(reference), "allowed_hosts": allowed}


def _fetch_key(source: str, *, local: bool) -> str:
    return f"{local} {canonical_name(source)}"


async def _awaited(work: Awaitable[Model]) -> Model:
    return await work
