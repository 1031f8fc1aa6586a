"""A layout in the engine's terms: which ggml device gets each part of a model."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from moorage.plugins.llama.loading.cpu_kernels import KernelChoice
from moorage.plugins.llama.loading.weights import Overrides, Siting
from moorage.sdk import CPU, Binding, EngineDevice, Kernel, Layout, Model, MoorageError, UnavailableError
from moorage.sdk.gguf import read_header, shards_of

_EVERY_LAYER = 1 << 16


class Part(NamedTuple):
    files: tuple[str, ...]
    siting: Siting
    overrides: Overrides

    @staticmethod
    def of(model: Model, files: tuple[str, ...], siting: Siting) -> "Part":
        return Part(files, siting, tuple(model.metadata_overrides.get(files[0], {}).items()))


class Sight(NamedTuple):
    file: str
    device: int | None
    """None for the CPU."""


class Arrangement(NamedTuple):
    main: Part
    draft: Part | None
    sight: Sight | None
    kernels: tuple[Kernel, ...]


def arrange(
    model: Model, layout: Layout, binding: Binding, find: Callable[[EngineDevice], int], choice: KernelChoice
) -> Arrangement:
    def device(device_id: str) -> int:
        if device_id not in binding:
            raise UnavailableError(f"The backend does not show {device_id}.", "Run `moorage doctor`.")
        return find(binding[device_id])

    shares = tuple((device(share.device), share.layers) for share in layout.gpus if share.layers > 0)
    if len(dict(shares)) < len(shares):
        raise MoorageError("The layout names a device twice.", "Report this to the planner's author.")
    main = Part.of(
        model, model.files, Siting(shares, layout.cpu_experts if shares else 0, layout.mtp, choice.repacks)
    )
    if not generates(model):
        return Arrangement(main, None, None, choice.kernels)

    draft = sight = None
    if model.draft and model.settings.speculation:
        # A draft is worth having only if it is quick, so all of it goes beside the output layer.
        files = tuple(map(str, shards_of(Path(model.draft))))
        beside = tuple((last, _EVERY_LAYER) for last, _ in shares[-1:])
        draft = Part.of(model, files, Siting(beside, mtp=_is_mtp_head(files[0]), repacks=choice.repacks))
    if model.projector and layout.projector is not None:
        sight = Sight(model.projector, None if layout.projector == CPU else device(layout.projector))
    return Arrangement(main, draft, sight, choice.kernels)


@cache
def _is_mtp_head(path: str) -> bool:
    """Whether the file holds a head for multi-token prediction, and not a whole model."""
    header = read_header(path)
    blocks = {tensor.name.split(".")[1] for tensor in header.tensors if tensor.name.startswith("blk.")}
    has_head = header.number(f"{header.architecture}.nextn_predict_layers") > 0
    return header.architecture == "gemma4-assistant" or (has_head and "0" not in blocks)


def generates(model: Model) -> bool:
    return {"embedding", "rerank"}.isdisjoint(model.details.capabilities)
