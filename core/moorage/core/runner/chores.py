"""The server's tasks that are no request: the model's names, its context and its caches."""

from collections.abc import Callable
from functools import partial

from msgspec import structs

from moorage.core.placement.plans import LoadPlan
from moorage.core.runner import protocol
from moorage.core.runner.decoder import Decoder
from moorage.core.runner.tasks import Action, Preparer
from moorage.core.types.engine import LoadedModel
from moorage.core.types.models import Model
from moorage.core.types.placement import Layout, Placement


class Chores:
    def __init__(
        self,
        chosen: LoadPlan,
        loaded: LoadedModel,
        measure: Callable[[Model, Layout], Placement],
        make_preparer: Callable[[Model], Preparer],
        decoder: Decoder,
    ) -> None:
        self.preparers: dict[int, Preparer] = {}
        """One for each name, by the number that the server gave it. Only the decode thread changes it."""
        self._chosen, self._loaded, self._measure = chosen, loaded, measure
        self._make_preparer, self._decoder = make_preparer, decoder
        self._set_name(protocol.FIRST_NAME, make_preparer(chosen.model))

    def prepare(self, number: int, task: protocol.Chore) -> protocol.Outcome | Action:
        decoder = self._decoder
        match task:
            case protocol.AddName(name, model):
                return partial(
                    decoder.answer, number, partial(self._set_name, name, self._make_preparer(model))
                )
            case protocol.RemoveName(name):
                return partial(decoder.answer, number, partial(self._set_name, name, None))
            case protocol.DryRun(context):
                return protocol.Measured(self._dry_run(context))
            case protocol.Resize(context):
                return partial(decoder.resize_soon, number, context)
            case protocol.Answered():
                return partial(decoder.end_wait, number)
            case protocol.LimitCache(size):
                return partial(decoder.limit_cache, number, size)
            case protocol.MovePrefixes():
                return partial(decoder.move_prefixes, number, task)

    def _set_name(self, name: int, preparer: Preparer | None) -> None:
        loaded = self._loaded
        try:
            if preparer is None:
                del self.preparers[name]
            else:
                adapters = preparer.model.all_adapters if loaded.swaps_adapters else ()
                preparer.adapters = [loaded.load_adapter(adapter.path) for adapter in adapters]
                self.preparers[name] = preparer
        finally:
            if loaded.swaps_adapters:
                loaded.keep_adapters(
                    {adapter for each in self.preparers.values() for adapter in each.adapters}
                )
                self._decoder.placement = loaded.placement()

    def _dry_run(self, context: int) -> Placement:
        model, layout = self._chosen.model, structs.replace(self._chosen.plan.layout, context=context)
        if not self._loaded.swaps_adapters:
            return self._measure(model, layout)
        # The adapters have changed since the load, and count among the weights, which a resize leaves alone.
        settings = structs.replace(model.settings, adapters=())
        bare = self._measure(structs.replace(model, adapters=(), settings=settings), layout)
        held = {use.id: use.weights_bytes for use in self._decoder.placement.devices}
        uses = (structs.replace(use, weights_bytes=held.get(use.id, 0)) for use in bare.devices)
        return structs.replace(bare, devices=tuple(uses))
