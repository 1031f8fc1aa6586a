"""The seeds of a request's several choices."""

from msgspec import structs

from moorage.sdk import Options

_SEEDS = 2**32 - 1
"""How many distinct seeds llama.cpp has. It takes the last 32-bit number to mean a random one."""


def for_choice(options: Options, index: int) -> Options:
    """With a seed, the choices repeat between runs, yet differ from each other."""
    if not index or options.seed is None or options.seed == -1:
        return options
    return structs.replace(options, seed=(options.seed + index) % _SEEDS)
