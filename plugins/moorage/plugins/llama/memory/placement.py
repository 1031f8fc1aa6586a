"""Reading back where a model is. A dry run and a real load are read in the same way."""

from collections import Counter
from collections.abc import Sequence

from moorage.plugins.llama.bindings import abi
from moorage.plugins.llama.loading.cpu_kernels import tensors_of
from moorage.plugins.llama.loading.session import Session
from moorage.plugins.llama.loading.tally import Tally
from moorage.plugins.llama.memory.estimate import estimate
from moorage.plugins.llama.settings import adapters_of
from moorage.sdk import CPU, DeviceUse, Kernel, Model, Placement


def read_placement(tally: Tally, model: Model, session: Session, kernels: Sequence[Kernel]) -> Placement:
    """Add the session, its draft and the adapters to `tally`, which may hold a projector already."""
    weights = session.weights
    _add_session(tally, session)
    if session.draft is not None:
        _add_session(tally, session.draft)
    if session.head is not None:
        _add_session(tally, session.head, with_weights=session.head.weights is not weights)
    for adapter in adapters_of(model):  # The engine's count leaves them out. Each goes beside its base.
        tally.add_tensors(tensors_of(adapter.path), weights)
    layers = Counter(map(tally.id_of_name, weights.layer_devices))
    holders = dict.fromkeys([*layers, *(tally.weights + tally.kv + tally.compute), CPU])
    return Placement(
        layers=layers.total(),
        gpu_layers=layers.total() - layers[CPU],
        context=session.n_ctx,
        devices=tuple(_use(tally, device, layers[device]) for device in sorted(holders, key=CPU.__eq__)),
        cpu_experts=min(weights.siting.cpu_experts, layers.total() - 1) if weights.has_experts else 0,
        estimated=tally.estimated,
        kernels=tuple(kernels),
    )


def _add_session(tally: Tally, session: Session, *, with_weights: bool = True) -> None:
    breakdown = abi.memory_breakdown(session.context)
    if breakdown is None:
        estimate(tally, session, with_weights=with_weights)
        return
    for buffer_type, sizes in breakdown.items():
        device = tally.id_of_buffer_type(buffer_type)
        tally.weights[device] += sizes.weights * with_weights
        tally.kv[device] += sizes.kv
        tally.compute[device] += sizes.compute


def _use(tally: Tally, device: str, layers: int) -> DeviceUse:
    return DeviceUse(
        id=device,
        layers=layers,
        weights_bytes=tally.weights[device],
        kv_bytes=tally.kv[device],
        compute_bytes=tally.compute[device],
    )
