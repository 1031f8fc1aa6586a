"""Picks the best plan among the backends, and the fewest models to evict for it."""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec import Struct, structs

from moorage.core.errors import MoorageError, NoBackendError
from moorage.core.placing.candidates import Candidate, candidates, hindrances, wants_cpu
from moorage.core.placing.checks import draw
from moorage.core.placing.probes import Probes, Wish
from moorage.core.scheduler import choose_victims
from moorage.core.types.hardware import CPU, Device
from moorage.core.types.placement import Plan, Shape

Sizes = Mapping[str, int]
"""Bytes by device."""


class Choice(Struct, frozen=True, kw_only=True):
    plan: Plan
    shape: Shape
    candidate: Candidate
    victims: tuple[str, ...] = ()
    """Loaded models that must go first."""
    gpus_expected: bool = False
    """Whether a person would expect this model on a GPU, so that a layer on the CPU deserves a warning."""

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(d for d in self.candidate.devices if d.id in (CPU, *self.plan.layout.device_ids))

    @property
    def merit(self) -> tuple[bool, int, int, bool]:
        """What is worth evicting another model for."""
        plan = self.plan
        return plan.fits, plan.placement.gpu_layers, -plan.layout.cpu_experts, plan.layout.projector != CPU


async def choose(probes: Probes, wish: Wish, free: Sizes, evictable: Mapping[str, Sizes]) -> Choice:
    """The plan may not fit; then it names no victims. `evictable` has the most expendable model first."""
    devices = probes.inventory.devices
    holders = {name: draw(sizes, devices) for name, sizes in evictable.items()}
    allowed = candidates(wish.model, probes.inventory)

    async def without(gone: Iterable[str]) -> Choice:
        freed = [holders[name] for name in gone]
        budgets = {device: size + sum(held.get(device, 0) for held in freed) for device, size in free.items()}
        return await _best(probes, allowed, wish, budgets)

    choice = await without(())
    if holders and not _ideal(choice, allowed):
        utmost = await without(holders)
        if not utmost.plan.fits:
            choice = utmost
        elif utmost.merit > choice.merit:
            names = list(holders)
            for count in range(1, len(names) + 1):
                choice = utmost if count == len(names) else await without(names[:count])
                if choice.merit >= utmost.merit:
                    break
            need = with_reserve(
                draw(choice.plan.placement.bytes_by_device, devices), wish.model.settings.reserve
            )
            victims = choose_victims(need, free, {name: holders[name] for name in names[:count]})
            choice = structs.replace(choice, victims=tuple(victims))
    return _explained(choice, probes, wish)


def with_reserve(sizes: Sizes, reserve: int) -> dict[str, int]:
    return {device: size + (0 if device == CPU else reserve) for device, size in sizes.items() if size}


async def _best(probes: Probes, allowed: list[Candidate], wish: Wish, budgets: Sizes) -> Choice:
    choices: list[Choice] = []
    for tier in ([c for c in allowed if c.has_gpus], [c for c in allowed if not c.has_gpus]):
        answers = await asyncio.gather(*(probes.ask(c, wish, budgets) for c in tier), return_exceptions=True)
        for candidate, answer in zip(tier, answers, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            if answer:
                choices.append(Choice(plan=answer.plan, shape=answer.shape, candidate=candidate))
        if choices:
            return max(choices, key=_preference)
    raise _nobody(probes, wish, allowed)


def _preference(choice: Choice) -> tuple[object, ...]:
    gpus = [device for device in choice.devices if device.id != CPU]
    remote = {device.id for device in gpus if device.kind == "remote"}
    return (
        choice.merit,
        -sum(share.layers for share in choice.plan.layout.gpus if share.device in remote),
        choice.plan.layout.context,
        -len(gpus),
        all(device.kind == "discrete" for device in gpus),
        min((device.bandwidth for device in gpus), default=0),
        all(device.id in choice.candidate.backend.devices for device in gpus),  # its provider's own backend
        -len(choice.candidate.devices),
    )


def _ideal(choice: Choice, allowed: list[Candidate]) -> bool:
    whole = choice.merit == (True, choice.shape.layers, 0, True)
    return choice.plan.fits and (whole or not any(candidate.has_gpus for candidate in allowed))


def _explained(choice: Choice, probes: Probes, wish: Wish) -> Choice:
    """Add what the planner could not know: the GPUs that it was never offered."""
    settings, placement = wish.model.settings, choice.plan.placement
    wanted = placement.layers if settings.gpu_layers is None else min(settings.gpu_layers, placement.layers)
    if wants_cpu(settings):
        return choice
    failed = [f'Backend "{name}" failed while planning: {error}' for name, error in probes.suspects.items()]
    missing = [*hindrances(probes.inventory), *failed]
    reasons = [*placement.reasons, *(missing if placement.gpu_layers < wanted else ())]
    if choice.victims:
        reasons.append(f"To make room, {', '.join(choice.victims)} must be unloaded first.")
    plan = structs.replace(choice.plan, placement=structs.replace(placement, reasons=tuple(reasons)))
    expected = settings.gpu_layers is None or placement.gpu_layers < wanted
    return structs.replace(
        choice, plan=plan, gpus_expected=expected and (bool(missing) or choice.candidate.has_gpus)
    )


def _nobody(probes: Probes, wish: Wish, allowed: list[Candidate]) -> MoorageError:
    model = wish.model
    if probes.suspects:
        return next(iter(probes.suspects.values()))
    if allowed:
        tried = ", ".join(candidate.backend.name for candidate in allowed)
        return NoBackendError(
            f'No backend ({tried}) can load model "{model.name}", whose format is {model.details.format}.',
            "Install a plugin with an engine for that format.",
        )
    faults = [f"{p.message} {p.remedy}" for p in probes.inventory.all_problems() if p.severity == "fault"]
    return NoBackendError(
        f'No backend passed validation, so model "{model.name}" cannot load.',
        " ".join(faults) or "Run `moorage doctor` to see why.",
    )
