"""Which builds of the engine suit which cards and drivers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from moorage.sdk import Backend, Device, Problem
from moorage.sdk.wheels import wheel_command

Version = tuple[int, int]


class Wheel(NamedTuple):
    flavour: str
    toolkit: Version
    real: tuple[Version, ...]
    """The architectures with compiled kernels."""
    ptx: Version | None
    """What the driver can compile for newer cards, if it is as new as the toolkit."""


_SINCE_TURING = ((7, 5), (8, 0), (8, 6), (8, 9))
_SINCE_PASCAL = ((6, 0), (6, 1), (7, 0), *_SINCE_TURING)

# The engine's prebuilt wheels, newest first.
_WHEELS = (
    *(Wheel(f"cu13{minor}", (13, minor), (*_SINCE_TURING, (9, 0)), (9, 0)) for minor in (2, 0)),
    *(Wheel(f"cu12{minor}", (12, minor), (*_SINCE_PASCAL, (9, 0)), (9, 0)) for minor in (5, 4, 3, 2, 1)),
    Wheel("cu118", (11, 8), _SINCE_PASCAL, None),
)


def setup(driver: str, capabilities: Sequence[str]) -> str:
    """How to get a backend for all of these cards."""
    remedy = "Run `moorage backend build cuda`."
    wheel = suitable_wheel(driver, capabilities)
    if wheel is None:
        return f"{remedy} No prebuilt wheel suits these cards and this driver."
    return (
        f"{remedy} With no CUDA compiler, install the prebuilt engine, which needs the cudart and cuBLAS "
        f"libraries of CUDA {wheel.toolkit[0]}: `{wheel_command(wheel.flavour)}`."
    )


def suitable_wheel(driver: str, capabilities: Sequence[str]) -> Wheel | None:
    """The newest that the driver can run and that covers every card."""
    cards = [card for text in capabilities if (card := parse_version(text))]
    newest = parse_version(driver) or (0, 0)
    usable = (wheel for wheel in _WHEELS if wheel.toolkit <= newest)
    return next((wheel for wheel in usable if all(_covers(wheel, card) for card in cards)), None)


def with_refusals(backend: Backend, cards: Sequence[Device]) -> Backend:
    """Refuse what the backend's own description rules out. All else is left for validation to judge."""
    refusals = {card.id: problem for card in cards if (problem := _refusal(backend, card))}
    return structs.replace(backend, refusals=refusals)


def parse_version(text: str) -> Version | None:
    """The first two numbers of `12.4` or `12.4.131`."""
    found = re.match(r"([0-9]{1,4})\.([0-9]{1,4})", text)
    return (int(found[1]), int(found[2])) if found else None


def _covers(wheel: Wheel, card: Version) -> bool:
    """Compiled kernels also run on later cards of the same major version."""
    compiled = any(real[0] == card[0] and real <= card for real in wheel.real)
    return compiled or (wheel.ptx is not None and wheel.ptx <= card)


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
            remedy=f"Update the driver, or run `moorage backend build cuda` with CUDA {driver[0]}'s toolkit.",
        )
    return None
