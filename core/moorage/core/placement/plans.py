"""Makes a plan inside a probe. Core takes no planner's word: it checks each plan by a dry run of its own."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache

from msgspec import Struct, structs

from moorage.core.devices.matching import bind_some
from moorage.core.errors import BackendError, MoorageError
from moorage.core.process.context import ChildContext
from moorage.core.types.engine import Binding, Engine
from moorage.core.types.hardware import CPU, Backend, Device
from moorage.core.types.models import Model
from moorage.core.types.placement import Demand, Layout, Measure, Placement, Plan, Prediction, Shape
from moorage.core.types.units import MIB, format_bytes

Sizes = Mapping[str, int]
"""Bytes by device."""

PlanArguments = tuple[Model, int | None, Backend, tuple[Device, ...], bool]
"""A model, the context that a request asked for, a backend, devices whose free memory is the budget, and
whether they may be timed for a prediction."""

_DEFAULT_CONTEXT = 8192
_LEAST_DEFAULT_CONTEXT = 4096


class LoadPlan(Struct, frozen=True, kw_only=True):
    """The plan that was chosen for a load, with all that a runner needs to carry it out."""

    model: Model
    backend: Backend
    offered: tuple[Device, ...]
    plan: Plan
    shape: Shape
    victims: tuple[str, ...] = ()
    """Loaded models that must go first."""
    gpus_expected: bool = False
    """Whether a person would expect this model on a GPU, so that a layer on the CPU deserves a warning."""

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(d for d in self.offered if d.id in (CPU, *self.plan.layout.device_ids))

    @property
    def merit(self) -> tuple[bool, int, int, bool]:
        """What is worth evicting another model for."""
        plan = self.plan
        return plan.fits, plan.placement.gpu_layers, -plan.layout.cpu_experts, plan.layout.projector != CPU


def plan_model(child: ChildContext, arguments: PlanArguments) -> tuple[Plan, Shape] | None:
    """Runs in a probe. None if this backend's engine does not know the model."""
    model, asked, backend, devices, may_time = arguments
    engine = child.open_engine(backend)
    if not engine.supports(model):
        return None
    shape = engine.inspect(model)
    fixed = model.settings.context or (asked and min(asked, shape.trained_context))
    demand = Demand(
        model=model.name,
        shape=shape,
        settings=model.settings,
        context=fixed or min(_DEFAULT_CONTEXT, shape.trained_context),
        min_context=fixed or min(_LEAST_DEFAULT_CONTEXT, shape.trained_context),
    )

    @cache
    def measure(layout: Layout) -> Placement:
        return engine.measure(model, layout, _binding(engine, backend, devices, layout.device_ids))

    def predict(layout: Layout) -> Prediction | None:
        binding = _binding(engine, backend, devices, layout.device_ids)
        return engine.predict(model, layout, binding, may_time=may_time)

    hook = "moorage_plan_memory"
    for planner in child.plugins.implementers(hook):
        plan = child.plugins.call(
            planner, hook, demand=demand, devices=devices, measure=measure, predict=predict
        )
        if plan is None:
            continue
        if fault := next(validate_plan(plan, demand, devices, measure), None):
            raise MoorageError(
                f'The plan that plugin "{planner}" made for model "{model.name}" was rejected: {fault}.',
                f'Mend the plugin, or add "{planner}" to `disable` under [plugins] in the config.',
            )
        placement = annotated(measure(plan.layout), backend.name, plan.placement)
        if prediction := predict(plan.layout):
            placement = structs.replace(placement, **structs.asdict(prediction))
        return structs.replace(plan, placement=placement, backend=backend.name), shape
    raise child.plugins.missing(hook, f'plan memory for model "{model.name}"')


def open_engine(child: ChildContext, backend: Backend, devices: Sequence[Device]) -> tuple[Engine, Binding]:
    engine = child.open_engine(backend)
    return engine, _binding(engine, backend, devices, [device.id for device in devices])


def _binding(engine: Engine, backend: Backend, devices: Sequence[Device], used: Collection[str]) -> Binding:
    """Only the cards that are `used` get a context, so one that is full costs a probe nothing."""
    binding = bind_some(engine.devices(), devices, {CPU, *used})
    if lost := [d.id for d in devices if d.id in used and d.id not in (*binding, CPU)]:
        cause = f'Backend "{backend.name}" no longer shows {", ".join(lost)}.'
        raise BackendError(cause, "Run `moorage doctor` to see why.", problem="driver_unusable")
    return binding


def annotated(measured: Placement, backend: str, planned: Placement) -> Placement:
    """An engine's count, with its backend's name, and the plan's reasons and predictions."""
    devices = tuple(structs.replace(use, backend=backend) for use in measured.devices)
    return structs.replace(
        measured,
        devices=devices,
        reasons=planned.reasons,
        alternatives=planned.alternatives,
        tokens_per_second=planned.tokens_per_second,
        prompt_tokens_per_second=planned.prompt_tokens_per_second,
    )


def validate_plan(plan: Plan, demand: Demand, devices: Sequence[Device], measure: Measure) -> Iterator[str]:
    """What is wrong with a plan, each as a clause. Read only the first: it may not be measurable."""
    layout, free = plan.layout, {device.id: device.free_bytes for device in devices}
    yield from (f"it uses {name}, which was not offered" for name in layout.device_ids if name not in free)
    if layout.context < demand.min_context:
        yield f"its context of {layout.context:,} is below the {demand.min_context:,} that is needed"
    if layout.kv_cache != demand.settings.kv_cache:
        yield f"it changes the cache type to {layout.kv_cache}"
    if plan.fits:
        placement = measure(layout)
        for name, size in placement.bytes_by_device.items():
            if size > free.get(name, size):
                yield f"it needs {format_bytes(size)} on {name}, which has {format_bytes(free[name])} free"
        if demand.settings.placement == "gpu" and placement.gpu_layers < placement.layers:
            yield 'it leaves layers on the CPU, against placement = "gpu"'


def placement_mismatch(planned: Placement, measured: Placement) -> str | None:
    """How a load differs from its plan, if by more than rounding."""
    if measured.gpu_layers != planned.gpu_layers:
        return f"The plan had {planned.gpu_layers} layers on GPUs; the engine put {measured.gpu_layers}."
    expected = planned.bytes_by_device
    for device, size in measured.bytes_by_device.items():
        if device != CPU and abs(size - expected.get(device, 0)) > max(size // 100, 8 * MIB):
            plan = format_bytes(expected.get(device, 0))
            return f"The plan had {plan} on {device}, but the engine allocated {format_bytes(size)}."
    return None


def with_contexts(sizes: Sizes, devices: Sequence[Device]) -> dict[str, int]:
    """What a model's process takes in all: its buffers, and the driver's context on each of its cards."""
    contexts = {device.id: device.context_bytes for device in devices}
    return {name: size and size + contexts.get(name, 0) for name, size in sizes.items()}


def memory_cost(sizes: Sizes, devices: Sequence[Device], reserve: int = 0) -> dict[str, int]:
    """What memory on these devices takes from each budget. An integrated GPU's is host RAM too."""
    shared = sum(sizes.get(device.id, 0) for device in devices if device.bounded_by_ram)
    on_gpus = {name: size + reserve for name, size in sizes.items() if size}
    return on_gpus | {CPU: sizes.get(CPU, 0) + shared}
