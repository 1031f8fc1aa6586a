"""Planning, as it happens inside a child."""

from collections.abc import Sequence
from functools import cache

from msgspec import Struct, structs

from moorage.core.children.context import ProbeContext
from moorage.core.errors import BackendError, MoorageError
from moorage.core.inventory.matching import bind
from moorage.core.placing.checks import objection
from moorage.core.types.engine import Binding, Engine
from moorage.core.types.hardware import CPU, Backend, Device
from moorage.core.types.models import Model
from moorage.core.types.placement import Demand, Layout, Placement, Plan, Shape

_DEFAULT_CONTEXT = 8192
_LEAST_DEFAULT_CONTEXT = 4096


class Question(Struct, frozen=True, kw_only=True):
    model: Model
    context: int | None
    """What a request asked for. The model's settings win over it."""
    backend: Backend
    devices: tuple[Device, ...]
    """With the budget as their free memory."""


class Answer(Struct, frozen=True, kw_only=True):
    plan: Plan
    shape: Shape


def plan_model(probe: ProbeContext, question: Question) -> Answer | None:
    """None if this backend's engine does not know the model."""
    model, devices = question.model, question.devices
    engine, binding = bound_engine(probe, question.backend, devices, needed=[d.id for d in devices])
    if not engine.supports(model):
        return None
    demand = _demand(model, engine.inspect(model), question.context)

    @cache
    def measure(layout: Layout) -> Placement:
        return engine.measure(model, layout, binding)

    for planner in probe.registry.implementers("moorage_plan_memory"):
        plan = probe.registry.one(
            planner, "moorage_plan_memory", demand=demand, devices=devices, measure=measure
        )
        if plan is None:
            continue
        if fault := objection(plan, demand, devices, measure):
            raise MoorageError(
                f'The plan that plugin "{planner}" made for model "{model.name}" was rejected: {fault}.',
                f'Mend the plugin, or add "{planner}" to `disable` under [plugins] in the config.',
            )
        told = plan.placement
        counted = structs.replace(measure(plan.layout), reasons=told.reasons, alternatives=told.alternatives)
        backend = question.backend.name
        plan = structs.replace(plan, placement=stamped(counted, backend), backend=backend)
        return Answer(plan=plan, shape=demand.shape)
    raise probe.registry.missing("moorage_plan_memory", f'plan memory for model "{model.name}"')


def bound_engine(
    probe: ProbeContext, backend: Backend, devices: Sequence[Device], *, needed: Sequence[str]
) -> tuple[Engine, Binding]:
    engine = probe.open_engine(backend)
    binding = bind(engine.devices(), devices)
    if lost := [device for device in needed if device not in binding and device != CPU]:
        raise BackendError(
            f'Backend "{backend.name}" no longer shows {", ".join(lost)}.',
            "Run `moorage doctor` to see why.",
            problem="driver_unusable",
        )
    return engine, binding


def stamped(placement: Placement, backend: str) -> Placement:
    return structs.replace(
        placement, devices=tuple(structs.replace(u, backend=backend) for u in placement.devices)
    )


def _demand(model: Model, shape: Shape, asked: int | None) -> Demand:
    trained = shape.trained_context
    fixed = model.settings.context or (asked and min(asked, trained))
    return Demand(
        model=model.name,
        shape=shape,
        settings=model.settings,
        context=fixed or min(_DEFAULT_CONTEXT, trained),
        min_context=fixed or min(_LEAST_DEFAULT_CONTEXT, trained),
    )
