"""How the provider of remote devices and the engine agree on which workers a process may use."""

import os

ENDPOINTS_VARIABLE = "LLAMA_VISIBLE_WORKERS"
"""Goes in a remote device's `visibility`. A worker can hang or abort its client, so a child meets only
those that it needs."""


def remote_endpoints() -> list[str]:
    """Each `HOST:PORT` that this process may connect to."""
    named = os.environ.get(ENDPOINTS_VARIABLE, "").split(",")
    return [endpoint for endpoint in dict.fromkeys(named) if ":" in endpoint]


def remote_uuid(endpoint: str, index: int) -> str:
    """The identity of a worker's device, by which core matches the engine's view to the provider's."""
    return f"{endpoint}/{index}"
