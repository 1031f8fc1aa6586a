"""How the commands put a placement into words."""

from moorage.sdk import CPU, Placement


def where(placement: Placement) -> str:
    """As in `CPU`, `cuda:0, cuda:1 (81/81 layers)` or `cuda:0 + CPU (47/81 layers on GPUs)`."""
    gpus = ", ".join(use.id for use in placement.devices if use.id != CPU and use.layers)
    if not placement.gpu_layers:
        return "CPU"
    share = f"{placement.gpu_layers}/{placement.layers} layers"
    if placement.gpu_layers < placement.layers:
        return f"{gpus} + CPU ({share} on GPUs)"
    experts = f", experts of {placement.cpu_experts} on the CPU" if placement.cpu_experts else ""
    return f"{gpus} ({share}{experts})"
