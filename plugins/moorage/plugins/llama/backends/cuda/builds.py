"""Which builds of the engine suit which cards and drivers."""

from collections.abc import Sequence

from msgspec import structs

from moorage.plugins.llama.backends.architectures import cards_to_compile_for, parse_version
from moorage.plugins.llama.backends.wheels import platform_fault, suitable_wheels, with_build, with_setup
from moorage.sdk import Backend, Device, Problem


def advised(cards: Sequence[Device], driver: str) -> list[Device]:
    """The cards, each saying how to get a backend for all of them."""
    if platform_fault("cuda"):
        return [with_build(card, "cuda") for card in cards]
    kind, rest = "cuda", ". Or compile for these cards"
    if not suitable_wheels("cuda", [card.architecture for card in cards], driver):
        kind = "vulkan"
        rest = ", as no prebuilt CUDA wheel suits these cards and this driver. Or compile CUDA for them"
    return [with_setup(card, kind, f"{rest}: `moorage backend build cuda`.") for card in cards]


def with_refusals(backend: Backend, cards: Sequence[Device]) -> Backend:
    """Refuse what the backend's own description rules out. All else is left for validation to judge."""
    refusals = {card.id: problem for card in cards if (problem := _refusal(backend, card))}
    return structs.replace(backend, refusals=refusals, compiles_for=cards_to_compile_for(backend, cards))


def _refusal(backend: Backend, card: Device) -> Problem | None:
    subject = f'Backend "{backend.name}" cannot drive {card.id} ({card.name})'
    built_for = backend.details.get("architectures", "").split()
    versions = [parse_version(text) for text in built_for]
    capability = parse_version(card.architecture)
    # A build may hold PTX, which runs on newer cards; nothing runs on an older one.
    if capability and versions and all(version and capability < version for version in versions):
        listed = ", ".join(built_for)
        message = f"{subject}: it was built for compute capability {listed}, not {card.architecture}."
        return Problem(code="architecture_unsupported", message=message, remedy=card.setup)
    toolkit = parse_version(backend.details.get("toolkit", ""))
    driver = parse_version(card.details.get("CUDA", ""))
    if toolkit and driver and toolkit[0] > driver[0]:
        return Problem(
            code="driver_unusable",
            message=f"{subject}: it needs CUDA {toolkit[0]}; the driver has {card.details['CUDA']}.",
            remedy=f"Update the driver, or get a backend that suits this one. {card.setup}",
        )
    return None
