"""Which NVIDIA cards a build has machine code for."""

import re
from collections.abc import Sequence

from moorage.sdk import Backend, Device


def has_machine_code(built_for: Sequence[str], capability: str) -> bool:
    """NVIDIA's machine code also runs on later cards of the same major version."""
    card = parse_version(capability) or (0, 0)
    return any(built[0] == card[0] and built <= card for built in filter(None, map(parse_version, built_for)))


def parse_version(text: str) -> tuple[int, int] | None:
    """The first two numbers of `12.4`, `12.4.131` or `CUDA 12.4`."""
    found = re.search(r"([0-9]{1,4})\.([0-9]{1,4})", text)
    return (int(found[1]), int(found[2])) if found else None


def cards_to_compile_for(backend: Backend, cards: Sequence[Device]) -> tuple[str, ...]:
    """The NVIDIA cards for which a prebuilt backend has only PTX, which the driver compiles on first use."""
    if backend.kind != "cuda" or "flavour" not in backend.details:
        return ()
    built_for = backend.details.get("architectures", "").split()
    return tuple(card.id for card in cards if not has_machine_code(built_for, card.architecture))
