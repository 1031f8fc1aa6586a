"""A layout in the engine's terms: which ggml device gets each part of a model."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from moorage.plugins.llama.weights import Siting
from moorage.sdk import CPU, Binding, EngineDevice, Layout, Model, MoorageError, UnavailableError
from moorage.sdk.gguf import shards_of

_EVERY_LAYER = 1 << 16


class Part(NamedTuple):
    files: tuple[str, ...]
    siting: Siting


class Sight(NamedTuple):
    file: str
    device: int | None
    """None for the CPU."""


class Arrangement(NamedTuple):
    main: Part
    draft: Part | None
    sight: Sight | None


def arrange(
    model: Model, layout: Layout, binding: Binding, find: Callable[[EngineDevice], int]
) -> Arrangement:
    def device(device_id: str) -> int:
        if device_id not in binding:
            raise UnavailableError(f"The backend does not show {device_id}.", "Run `moorage doctor`.")
        return find(binding[device_id])

    shares = tuple((device(share.device), share.layers) for share in layout.gpus if share.layers > 0)
    if len(dict(shares)) < len(shares):
        raise MoorageError("The layout names a device twice.", "Report this to the planner's author.")
    main = Part(model.files, Siting(shares, layout.cpu_experts if shares else 0))
    if not generates(model):
        return Arrangement(main, None, None)

    draft = sight = None
    if model.draft and model.settings.speculation:
        # A draft is worth having only if it is quick, so all of it goes beside the output layer.
        files = tuple(map(str, shards_of(Path(model.draft))))
        draft = Part(files, Siting(tuple((last, _EVERY_LAYER) for last, _ in shares[-1:])))
    if model.projector and layout.projector is not None:
        sight = Sight(model.projector, None if layout.projector == CPU else device(layout.projector))
    return Arrangement(main, draft, sight)


def generates(model: Model) -> bool:
    return {"embedding", "rerank"}.isdisjoint(model.details.capabilities)
