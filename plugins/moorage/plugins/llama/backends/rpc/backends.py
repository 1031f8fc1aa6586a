"""The backends that reach workers."""

from collections.abc import Sequence

from moorage.plugins.llama.backends.combining import combine
from moorage.plugins.llama.bindings.workers import workers_are_hidden
from moorage.sdk import Backend, Config, Device
from moorage.sdk.backends import all_backends


def find(config: Config, devices: Sequence[Device]) -> list[Backend]:
    """Each RPC backend alone, and joined to each local one so that a model can span cards and workers."""
    if workers_are_hidden():
        return []
    remote = [device for device in devices if device.id.startswith("rpc:")]
    found = all_backends(config)
    own = [backend.claiming(remote) for backend in found if backend.kind == "rpc"]
    sound = next((backend for backend in own if not backend.problems), None)
    if sound is None or all(device.problems for device in remote):
        return own
    local = [
        backend.claiming([device for device in devices if device.id.startswith(f"{backend.kind}:")])
        for backend in found
        if backend.kind != "rpc" and not backend.problems
    ]
    return [*own, *(combine(backend, sound) for backend in local if backend.devices)]
