"""Reading back where a model is. A dry run and a real load are read in the same way."""

from collections import Counter
from collections.abc import Iterable, Sequence

from moorage.plugins.llama.bindings import abi
from moorage.plugins.llama.loading.memory_usage import MemoryUsage
from moorage.plugins.llama.loading.session import Session
from moorage.plugins.llama.memory.estimate import estimate
from moorage.sdk import CPU, DeviceUse, Kernel, Placement
from moorage.sdk.gguf import Tensor


def read_placement(
    usage: MemoryUsage, session: Session, adapters: Iterable[Tensor], kernels: Sequence[Kernel]
) -> Placement:
    """Add the session, its draft and the adapters to `usage`, which may hold a projector already."""
    weights = session.weights
    _add_session(usage, session)
    if session.draft is not None:
        _add_session(usage, session.draft)
    if session.head is not None:
        _add_session(usage, session.head, with_weights=session.head.weights is not weights)
    # The engine's count leaves adapters out. Each tensor is beside its base.
    usage.add_tensors(adapters, weights)
    layers = Counter(map(usage.id_of_name, weights.layer_devices))
    holders = dict.fromkeys([*layers, *(usage.weights + usage.kv + usage.compute), CPU])
    return Placement(
        layers=layers.total(),
        gpu_layers=layers.total() - layers[CPU],
        context=session.n_ctx,
        devices=tuple(_use(usage, device, layers[device]) for device in sorted(holders, key=CPU.__eq__)),
        cpu_experts=min(weights.split.cpu_experts, layers.total() - 1) if weights.has_experts else 0,
        estimated=usage.estimated,
        kernels=tuple(kernels),
    )


def _add_session(usage: MemoryUsage, session: Session, *, with_weights: bool = True) -> None:
    breakdown = abi.memory_breakdown(session.context)
    if breakdown is None:
        estimate(usage, session, with_weights=with_weights)
        return
    for buffer_type, sizes in breakdown.items():
        device = usage.id_of_buffer_type(buffer_type)
        usage.weights[device] += sizes.weights * with_weights
        usage.kv[device] += sizes.kv
        usage.compute[device] += sizes.compute


def _use(usage: MemoryUsage, device: str, layers: int) -> DeviceUse:
    return DeviceUse(
        id=device,
        layers=layers,
        weights_bytes=usage.weights[device],
        kv_bytes=usage.kv[device],
        compute_bytes=usage.compute[device],
    )
