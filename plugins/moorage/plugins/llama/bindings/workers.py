"""How the provider of remote devices and the engine agree on which workers a process may use."""

import os

ENDPOINTS_VARIABLE = "LLAMA_VISIBLE_WORKERS"
"""The variable for a remote device's `visibility`.

A worker can hang or abort its client, so a child connects only to those that it needs. Like
`CUDA_VISIBLE_DEVICES`, it also limits which are discovered.
"""


def remote_endpoints() -> list[str]:
    """Each `HOST:PORT` that this process may connect to."""
    named = os.environ.get(ENDPOINTS_VARIABLE, "").split(",")
    return [endpoint for endpoint in dict.fromkeys(named) if ":" in endpoint]


def may_reach(endpoint: str) -> bool:
    """Whether this process may discover a worker."""
    return ENDPOINTS_VARIABLE not in os.environ or endpoint in remote_endpoints()


def hide_workers() -> None:
    """Keep this process, and those that it starts, from every worker."""
    os.environ[ENDPOINTS_VARIABLE] = ""


def workers_are_hidden() -> bool:
    return os.environ.get(ENDPOINTS_VARIABLE) == ""


def remote_uuid(endpoint: str, index: int) -> str:
    """The identity of a worker's device, by which core matches the engine's view to the provider's."""
    return f"{endpoint}/{index}"
