"""Switches between the CPU's two ways to multiply a few tokens.

For more than one token the engine takes a kernel that works on tiles. That reads several rows of weights at
once, which defeats some processors' prefetching: a step with two tokens can then take over twice as long as
a step with one. Its plain kernel reads one row after another. Which wins depends on the processor, the model
and the number of tokens, so `costs.py` times both.
"""

from collections.abc import Callable
from ctypes import c_bool, c_void_p
from functools import partial

from moorage.plugins.llama.bindings import abi, ggml
from moorage.plugins.llama.loading.session import Session


def plain_kernel_switch(session: Session) -> Callable[[bool], None] | None:
    """None if the engine's CPU kernels compute no layer, or the engine's backend for it is out of reach."""
    cpu = ggml.device_of_type(ggml.DeviceType.CPU)
    if cpu is None or not (session.computes_on_cpu and session.weights.split.repacks):
        return None
    backend, registry = abi.backend_of(session.context, cpu), ggml.device_registry(cpu)
    switch = ggml.registry_function(registry, "ggml_backend_cpu_set_use_ref", None, c_void_p, c_bool)
    return partial(switch, backend) if backend and switch else None
