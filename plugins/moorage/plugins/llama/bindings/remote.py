"""Both ends of ggml's RPC backend: reaching workers' devices, and being a worker."""

import os
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_size_t, c_void_p
from typing import Any

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.bindings.devices import devices_in
from moorage.plugins.llama.bindings.workers import remote_endpoints, remote_uuid
from moorage.sdk import BackendError, MoorageError, log


def reach_workers(registry: int) -> Iterator[tuple[int, str]]:
    """Each device of the workers that this process is shown, with its UUID."""
    os.environ["GGML_RPC_NO_COMM"] = "1"  # Or a worker may be told to listen on every interface.
    add_server = _function(registry, "ggml_backend_rpc_add_server", c_void_p, c_char_p)
    for endpoint in remote_endpoints():
        worker = add_server(endpoint.encode())
        if worker is None:
            log.warning("worker_unreachable", endpoint=endpoint)
            continue
        ggml.backend_register(worker)
        for index, device in enumerate(devices_in(worker)):
            yield device, remote_uuid(endpoint, index)


def serve(registry: int, devices: Sequence[int], endpoint: str, cache: str | None, threads: int) -> None:
    """Block for as long as the process lives. Raises `MoorageError` if the worker cannot start, or stops."""
    arguments = (c_char_p, c_char_p, c_size_t, c_size_t, POINTER(c_void_p))
    start = _function(registry, "ggml_backend_rpc_start_server", None, *arguments)
    folder = None if cache is None else os.fsencode(cache)
    start(endpoint.encode(), folder, threads, len(devices), (c_void_p * len(devices))(*devices))
    raise MoorageError(f"The worker cannot listen on {endpoint}.", "Choose an IPv4 address and a free port.")


def _function(registry: int, name: str, result: Any, *arguments: Any) -> Any:
    function = ggml.registry_function(registry, name, result, *arguments)
    if function is None:
        remedy = "Build it again with `moorage backend build rpc`."
        raise BackendError(f"The RPC module has no {name}.", remedy, problem="backend_stale")
    return function
