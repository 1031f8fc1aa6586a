"""How the commands read a model's name, and put a placement into words."""

from moorage.sdk import CPU, Placement


def names_a_host(reference: str) -> bool:
    """As `hf.co/OWNER/REPO` and `localhost:5000/team/coder` do."""
    first, slash, _ = reference.partition("/")
    return bool(slash) and ("." in first.strip(".") or ":" in first)


def where(placement: Placement) -> str:
    """As in `CPU`, `cuda:0, cuda:1 (81/81 layers)` or `cuda:0 + CPU (47/81 layers on GPUs)`."""
    if placement.unmeasured:
        return "unmeasured"
    gpus = ", ".join(use.id for use in placement.devices if use.id != CPU and use.layers)
    if not placement.gpu_layers:
        return "CPU"
    if any(use.other_bytes for use in placement.devices):  # measured from outside, so no layer was counted
        return gpus
    share = f"{placement.gpu_layers}/{placement.layers} layers"
    if placement.gpu_layers < placement.layers:
        return f"{gpus} + CPU ({share} on GPUs)"
    experts = f", experts of {placement.cpu_experts} on the CPU" if placement.cpu_experts else ""
    return f"{gpus} ({share}{experts})"
