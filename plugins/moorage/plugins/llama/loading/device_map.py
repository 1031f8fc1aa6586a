"""The device map: which ggml device gets each part of a model, and so its tensor split."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from moorage.plugins.llama.loading.cpu_kernels import KernelChoice
from moorage.plugins.llama.loading.weights import Overrides, TensorSplit
from moorage.sdk import CPU, Binding, EngineDevice, Kernel, Layout, Model, MoorageError, UnavailableError
from moorage.sdk.gguf import read_header, shards_of

_EVERY_LAYER = 1 << 16


class WeightsSpec(NamedTuple):
    files: tuple[str, ...]
    split: TensorSplit
    overrides: Overrides

    @staticmethod
    def of(model: Model, files: tuple[str, ...], split: TensorSplit) -> "WeightsSpec":
        return WeightsSpec(files, split, tuple(model.metadata_overrides.get(files[0], {}).items()))


class ProjectorPlacement(NamedTuple):
    file: str
    device: int | None
    """The ggml device, or None for the CPU."""


class DeviceMap(NamedTuple):
    main: WeightsSpec
    draft: WeightsSpec | None
    projector: ProjectorPlacement | None
    kernels: tuple[Kernel, ...]


def map_devices(
    model: Model, layout: Layout, binding: Binding, find: Callable[[EngineDevice], int], choice: KernelChoice
) -> DeviceMap:
    def device(device_id: str) -> int:
        if device_id not in binding:
            raise UnavailableError(f"The backend does not show {device_id}.", "Run `moorage doctor`.")
        return find(binding[device_id])

    shares = tuple((device(share.device), share.layers) for share in layout.gpus if share.layers > 0)
    if len(dict(shares)) < len(shares):
        raise MoorageError("The layout names a device twice.", "Report this to the planner's author.")
    main = WeightsSpec.of(
        model,
        model.files,
        TensorSplit(shares, layout.cpu_experts if shares else 0, layout.mtp, choice.repacks),
    )
    if not generates(model):
        return DeviceMap(main, None, None, choice.kernels)

    draft = projector = None
    if model.draft and model.settings.speculation:
        # A draft model must be quick to be of use, so all of it goes on the output layer's device.
        files = tuple(map(str, shards_of(Path(model.draft))))
        beside = tuple((last, _EVERY_LAYER) for last, _ in shares[-1:])
        draft = WeightsSpec.of(
            model, files, TensorSplit(beside, mtp=_is_mtp_head(files[0]), repacks=choice.repacks)
        )
    if model.projector and layout.projector is not None:
        projector = ProjectorPlacement(
            model.projector, None if layout.projector == CPU else device(layout.projector)
        )
    return DeviceMap(main, draft, projector, choice.kernels)


@cache
def _is_mtp_head(path: str) -> bool:
    """Whether the file holds a head for multi-token prediction, and not a whole model."""
    header = read_header(path)
    blocks = {tensor.name.split(".")[1] for tensor in header.tensors if tensor.name.startswith("blk.")}
    has_head = header.number(f"{header.architecture}.nextn_predict_layers") > 0
    return header.architecture == "gemma4-assistant" or (has_head and "0" not in blocks)


def generates(model: Model) -> bool:
    return {"embedding", "rerank"}.isdisjoint(model.details.capabilities)
