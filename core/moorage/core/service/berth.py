"""A loaded model: its runner, and what was planned and measured for it."""

import asyncio
from dataclasses import dataclass, field

from msgspec import structs

from moorage.core.errors import Problem
from moorage.core.placing.choice import Choice
from moorage.core.placing.probe import stamped
from moorage.core.placing.probes import Wish
from moorage.core.service.remote import RemoteRunner
from moorage.core.types.events import Warned
from moorage.core.types.hardware import CPU
from moorage.core.types.models import Model
from moorage.core.types.options import Options
from moorage.core.types.placement import Placement

_SILENCE_SECONDS = 10


@dataclass(eq=False)
class Berth:
    model: Model
    """As it was resolved, without any request's wishes."""
    wish: Wish
    choice: Choice
    runner: RemoteRunner
    placement: Placement
    """The one measurement that every report is made from."""
    load_warnings: tuple[Warned, ...] = ()
    """For the requests that waited for the load."""
    resizing: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def max_context(self) -> int:
        """How far the context may grow."""
        shape = self.choice.shape
        fixed = self.model.settings.context is not None or not shape.has_kv_cache
        return self.placement.context if fixed else max(shape.trained_context, self.placement.context)

    def record(self, measured: Placement) -> None:
        """Take a new measurement, keeping what is known of why the model is placed so."""
        known, fresh = self.placement, stamped(measured, self.choice.plan.backend)
        self.placement = structs.replace(fresh, reasons=known.reasons, alternatives=known.alternatives)

    def is_held_back(self, wish: Wish) -> bool:
        """Whether an earlier request's `num_gpu` keeps layers off the GPUs that this one would have there."""
        limit, wanted = self.wish.model.settings.gpu_layers, wish.model.settings.gpu_layers
        binding = limit is not None and limit == self.placement.gpu_layers < self.placement.layers
        return binding and (wanted is None or wanted > self.placement.gpu_layers)

    def serves(self, model: Model) -> bool:
        """Whether a runner for `model` would be this one, so that no reload is needed."""
        return same_load(model, self.model)

    def fallback(self) -> Warned | None:
        """The warning for a model that is less on GPUs than a person would expect."""
        placement = self.placement
        if on_cpu := placement.layers - placement.gpu_layers:
            part = f"{on_cpu} of its {placement.layers} layers"
        elif placement.cpu_experts and self.model.settings.cpu_experts is None:
            part = f"the experts of {placement.cpu_experts} layers"
        else:
            part = "its vision projector" if self.choice.plan.layout.projector == CPU else ""
        if not part or not self.choice.gpus_expected:
            return None
        summary = f'Model "{self.model.name}" runs {part} on the CPU.'
        return Warned("cpu_fallback", " ".join([summary, *placement.reasons]))

    def problems(self) -> list[Problem]:
        stall_timeout = self.runner.stall_timeout
        problems = []
        if warning := self.fallback():
            remedy = f"`moorage plan {self.model.name}` shows what would put it wholly on GPUs."
            problems.append(Problem(code="cpu_fallback", message=warning.message, remedy=remedy))
        if self.runner.silent_seconds >= min(_SILENCE_SECONDS, stall_timeout / 2):
            problems.append(
                Problem(
                    code="runner_stalled",
                    message=f'The runner of "{self.model.name}" (pid {self.runner.pid}) makes no progress.',
                    remedy=f"It is replaced once that has lasted {stall_timeout:g} s (`stall_timeout`).",
                )
            )
        return problems


def same_load(first: Model, second: Model) -> bool:
    return _load_identity(first) == _load_identity(second)


def _load_identity(model: Model) -> tuple[object, ...]:
    """All that a runner holds of a model. The rest is applied to each request."""
    settings = structs.replace(
        model.settings, options=Options(), aliases=(), keep_alive=None, preload=False, overflow=None
    )
    return model.digest, model.files, model.projector, model.adapters, model.draft, model.template, settings
