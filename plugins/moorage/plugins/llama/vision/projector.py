"""Images, through the engine's multimodal library. Only a model with a projector imports this."""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moorage.plugins.llama.bindings import abi, engine_log
from moorage.plugins.llama.bindings.devices import describe
from moorage.plugins.llama.bindings.failures import explain, ran_out_of_memory
from moorage.plugins.llama.bindings.native import import_bindings, llama
from moorage.plugins.llama.loading.cpu_kernels import tensors_of
from moorage.plugins.llama.loading.device_map import ProjectorPlacement
from moorage.plugins.llama.loading.memory_usage import MemoryUsage
from moorage.plugins.llama.loading.session import Session, batch_size, flash_attention
from moorage.plugins.llama.loading.weights import Weights
from moorage.plugins.llama.settings import EngineSettings
from moorage.plugins.llama.vision.tiles import Chunks, Tile, Tiler
from moorage.sdk import (
    Layout,
    Media,
    ModelSettings,
    MoorageError,
    OutOfMemoryError,
    format_bytes,
)
from moorage.sdk.gguf import read_header

if TYPE_CHECKING:
    from llama_cpp import mtmd_cpp as mtmd
else:
    mtmd = import_bindings("mtmd_cpp")

mtmd.mtmd_helper_log_set(engine_log.callback, ctypes.c_void_p())

_KV_CACHE_FULL = 1
_OWN_LIMIT = -1
_QWEN_VL = ("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger", "qwen2.5o")
_QWEN_VL_LEAST_TOKENS = 1024
_HUGE_SIDE = 8192
_REMEDY = "Use the projector that came with this model, or set `vision = false`."


class Projector:
    def __init__(
        self, placement: ProjectorPlacement, weights: Weights, layout: Layout, settings: ModelSettings
    ) -> None:
        self._placement = placement
        self._batch = batch_size(layout)
        params = _parameters(placement, self._batch, flash_attention(settings))
        params.image_min_tokens = _least_tokens(placement.file, params, settings)
        params.n_threads = layout.threads
        _check_room(placement)
        with engine_log.capture() as self._log:
            context = mtmd.mtmd_init_from_file(os.fsencode(placement.file), weights.model, params)
        if context and (limits := _learnt_limits(context, placement.file, self._batch)):
            mtmd.mtmd_free(context)
            params.image_min_tokens, params.image_max_tokens = limits
            params.image_min_tokens = _least_tokens(placement.file, params, settings)
            with engine_log.capture() as self._log:
                context = mtmd.mtmd_init_from_file(os.fsencode(placement.file), weights.model, params)
        if context and ran_out_of_memory(self._log):  # Only the log tells that it has no compute buffer.
            mtmd.mtmd_free(context)
            context = None
        if not context:
            raise explain(
                self._log, f"The projector {Path(placement.file).name} could not be loaded", _REMEDY
            )
        self._context = context
        self.tiler = Tiler(context, self._batch) if mtmd.mtmd_support_vision(context) else None
        """None if the projector is for sound alone."""

    def count(self, usage: MemoryUsage) -> None:
        """Add the memory that it holds. The engine gives its compute buffers' sizes only in the log."""
        usage.weights[usage.id_of_device(self._placement.device)] += _weights_bytes(self._placement)
        usage.compute += usage.logged(self._log.text, "compute")

    def decode(self, session: Session, media: Media, sequence: int, position: int) -> int | None:
        assert isinstance(media, Tile) and self.tiler
        chunks = self.tiler.preprocess(media)
        chunk, after = chunks.items[media.index], llama.llama_pos(position)
        with engine_log.capture(echo=False) as log:
            # Encoding is a call of its own, because its failure has the same status as a full KV cache.
            if (status := mtmd.mtmd_encode_chunk(self._context, chunk)) == 0:
                embeddings: Any = mtmd.mtmd_get_output_embd(self._context)
                status = mtmd.mtmd_helper_decode_image_chunk(
                    self._context,
                    session.context,
                    chunk,
                    embeddings,
                    llama.llama_pos(position),
                    llama.llama_seq_id(sequence),
                    session.n_ubatch,
                    ctypes.pointer(after),
                    mtmd.mtmd_helper_post_decode_callback(),
                    ctypes.c_void_p(),
                )
                if status == _KV_CACHE_FULL:
                    return None
        if status != 0:
            raise explain(log, "The engine failed to read an image", "Try a smaller one.")
        return after.value

    def close(self) -> None:
        mtmd.mtmd_free(self._context)


@cache
def file_fault(path: str) -> MoorageError | None:
    """Why the engine cannot read it, if it cannot. That costs the model only its vision."""
    try:
        tensors_of(path)
    except MoorageError as error:
        return error
    with engine_log.capture(echo=False) as log:
        usage = _usage(path, _OWN_LIMIT)
    if usage is None or usage.total_bytes:
        return None
    return explain(log, f"The projector {Path(path).name} could not be read", _REMEDY)


def count_projector(
    usage: MemoryUsage, placement: ProjectorPlacement, layout: Layout, settings: ModelSettings
) -> None:
    """Add what a projector would hold."""
    weights, device = _weights_bytes(placement), usage.id_of_device(placement.device)
    total = _total_bytes(placement.file, batch_size(layout), flash_attention(settings))
    usage.weights[device] += weights
    if total is None:
        usage.estimated = True
    else:
        usage.compute[device] += max(total - weights, 0)


def _weights_bytes(placement: ProjectorPlacement) -> int:
    return sum(tensor.size_bytes for tensor in tensors_of(placement.file))


@cache
def _total_bytes(path: str, batch: int, flash: int) -> int | None:
    """The projector's memory, counted on the CPU wherever it is to go.

    The engine's dry run of a projector does allocate. In RAM, pages that are never touched cost nothing; on a
    card it would take memory that is promised to another model, or abort for the lack of it.
    """
    usage = abi.projector_usage(
        mtmd._libmtmd, os.fsencode(path), _parameters(ProjectorPlacement(path, None), batch, flash)
    )
    if usage is not None and not usage.total_bytes:
        raise MoorageError(f"The engine cannot read the projector {Path(path).name}.", _REMEDY)
    return None if usage is None else usage.total_bytes


def _check_room(placement: ProjectorPlacement) -> None:
    """The engine aborts if it cannot allocate a projector's weights."""
    if placement.device is None:
        return
    device, needed = describe(placement.device), _weights_bytes(placement)
    if device.total_bytes and device.free_bytes < needed:
        raise OutOfMemoryError(
            f"The projector needs {format_bytes(needed)}, and {device.handle} has "
            f"{format_bytes(device.free_bytes)} free.",
            "Free some memory, or set `vision = false`.",
        )


def _parameters(placement: ProjectorPlacement, batch: int, flash: int) -> mtmd.mtmd_context_params:
    params: mtmd.mtmd_context_params = mtmd.mtmd_context_params_default()
    params.use_gpu = placement.device is not None  # Or it would take the first GPU, whatever the plan said.
    params.device = ctypes.c_void_p(placement.device)
    params.flash_attn_type = flash
    params.print_timings = False
    params.image_min_tokens, params.image_max_tokens = _token_limits(placement.file, batch)
    return params


def _least_tokens(path: str, params: mtmd.mtmd_context_params, settings: ModelSettings) -> int:
    """Qwen-VL needs more tokens than its own minimum to locate things. The maximum still holds."""
    header, least = read_header(path), EngineSettings.of(settings).image_min_tokens
    limits = [params.image_max_tokens]
    if (header.text("clip.projector_type") or header.text("clip.vision.projector_type")) in _QWEN_VL:
        least, side = least or _QWEN_VL_LEAST_TOKENS, 2 * (header.number("clip.vision.patch_size") or 1)
        limits.append(header.number("clip.vision.image_max_pixels") // side**2)
    if least is None:
        return int(params.image_min_tokens)
    if own := _usage(path, _OWN_LIMIT):
        limits.append(own.image_max_tokens)
    return int(min([least, *(limit for limit in limits if limit > 0)]))


@cache
def _token_limits(path: str, batch: int) -> tuple[int, int]:
    """The fewest and the most tokens of an image: it must fit one batch, if the model reads it at once."""

    own = _usage(path, _OWN_LIMIT)
    if own is None or not own.non_causal or own.image_max_tokens <= batch:
        return _OWN_LIMIT, _OWN_LIMIT
    capped = _usage(path, batch)  # It fails if the batch is below the projector's own minimum.
    return _OWN_LIMIT if capped and capped.total_bytes else 1, batch


def _learnt_limits(context: mtmd.mtmd_context_p, path: str, batch: int) -> tuple[int, int] | None:
    """Without the C++ interface, `_token_limits` can be learnt only from a loaded projector."""
    if _usage(path, _OWN_LIMIT) or not mtmd.mtmd_support_vision(context):
        return None
    if not mtmd.mtmd_decode_use_non_causal(context, None):
        return None
    fewest, most = (max(Chunks(context, (side, side)).sizes) for side in (1, _HUGE_SIDE))
    return (_OWN_LIMIT if fewest <= batch else 1, batch) if fewest < most > batch else None


@cache
def _usage(path: str, image_max_tokens: int) -> abi.ProjectorUsage | None:
    params = mtmd.mtmd_context_params_default()
    params.use_gpu = params.warmup = False
    params.image_max_tokens = image_max_tokens
    return abi.projector_usage(mtmd._libmtmd, os.fsencode(path), params)
