"""Images, through the engine's multimodal library. Only a model with a projector imports this."""

import ctypes
import hashlib
import os
import weakref
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from moorage.plugins.llama import abi, engine_log
from moorage.plugins.llama.arrangement import Sight
from moorage.plugins.llama.devices import describe
from moorage.plugins.llama.failures import explain, ran_out_of_memory
from moorage.plugins.llama.native import import_bindings, llama
from moorage.plugins.llama.pixels import read_pixels
from moorage.plugins.llama.placement import tensors_of
from moorage.plugins.llama.session import Session, batch_size, flash_attention
from moorage.plugins.llama.tally import Tally
from moorage.plugins.llama.weights import Weights
from moorage.sdk import (
    BadRequestError,
    Image,
    Layout,
    Media,
    ModelSettings,
    MoorageError,
    OutOfMemoryError,
    format_bytes,
)

if TYPE_CHECKING:
    from llama_cpp import mtmd_cpp as mtmd
else:
    mtmd = import_bindings("mtmd_cpp")

mtmd.mtmd_helper_log_set(engine_log.callback, ctypes.c_void_p())

_POOL_FULL = 1
_OWN_LIMIT = -1
_REMEDY = "Use the projector that came with this model, or set `vision = false`."


class Picture:
    """An image cut up for one projector, with the tokens that the model expects around it."""

    def __init__(self, chunks: mtmd.mtmd_input_chunks_p, digest: bytes) -> None:
        self.chunks = chunks
        self.digest = digest
        self.tokens: int = mtmd.mtmd_helper_get_n_tokens(chunks)
        self.positions: int = mtmd.mtmd_helper_get_n_pos(chunks)
        """How far it moves a sequence on: less than `tokens` where positions have rows and columns."""
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, chunks)


class Projector:
    def __init__(self, sight: Sight, weights: Weights, layout: Layout, settings: ModelSettings) -> None:
        self._sight = sight
        self._batch = batch_size(layout)
        params = _parameters(sight, self._batch, flash_attention(settings))
        params.n_threads = layout.threads
        _check_room(sight)
        with engine_log.capture() as self._log:
            context = mtmd.mtmd_init_from_file(os.fsencode(sight.file), weights.model, params)
        if context and ran_out_of_memory(self._log):  # It carries on without its compute buffer.
            mtmd.mtmd_free(context)
            context = None
        if not context:
            raise explain(self._log, f"The projector {Path(sight.file).name} could not be loaded", _REMEDY)
        self._context = context

    def count(self, tally: Tally) -> None:
        """Add what it holds."""
        tally.weights[tally.id_of_device(self._sight.device)] += _weights_bytes(self._sight)
        tally.compute += tally.logged(self._log.text, "compute")

    def prepare(self, image: Image) -> Picture | None:
        """Return None if the projector is for sound alone. Any thread may call it."""
        if not mtmd.mtmd_support_vision(self._context):
            return None
        pixels = read_pixels(image.data)
        rgb = ctypes.cast(ctypes.c_char_p(pixels.tobytes()), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(pixels.width, pixels.height, rgb)
        chunks = mtmd.mtmd_input_chunks_init()
        assert bitmap and chunks
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        status = mtmd.mtmd_tokenize(self._context, chunks, ctypes.pointer(text), bitmaps, 1)
        mtmd.mtmd_bitmap_free(bitmap)
        picture = Picture(chunks, hashlib.sha256(image.data).digest())
        if status != 0:
            cause = f"This model cannot take an image of {pixels.width} by {pixels.height} pixels."
            raise BadRequestError(cause, "Scale or crop it.", field="images")
        self._check_fits_batch(picture)
        return picture

    def decode(self, session: Session, media: Media, sequence: int, position: int) -> int | None:
        assert isinstance(media, Picture)
        after = llama.llama_pos(position)
        with engine_log.capture(echo=False) as log:
            status = mtmd.mtmd_helper_eval_chunks(
                self._context,
                session.context,
                media.chunks,
                llama.llama_pos(position),
                llama.llama_seq_id(sequence),
                session.n_ubatch,
                False,
                ctypes.pointer(after),
            )
        # A failure to encode the image has the same status as a full pool.
        if status == _POOL_FULL and "failed to find a memory slot" in log.text:
            return None
        if status != 0:
            raise explain(log, "The engine failed to read an image", "Try a smaller one.")
        return after.value

    def close(self) -> None:
        mtmd.mtmd_free(self._context)

    def _check_fits_batch(self, picture: Picture) -> None:
        """Tokens that all attend to one another must be decoded together."""
        for index in range(mtmd.mtmd_input_chunks_size(picture.chunks)):
            chunk = mtmd.mtmd_input_chunks_get(picture.chunks, index)
            assert chunk
            tokens = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            is_image = mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE
            if is_image and tokens > self._batch and mtmd.mtmd_decode_use_non_causal(self._context, chunk):
                raise BadRequestError(
                    f"An image is read as {tokens} tokens at once, and the batch holds {self._batch}.",
                    f"Set `batch` and `context` to at least {tokens}.",
                    field="images",
                )


def count_projector(tally: Tally, sight: Sight, layout: Layout, settings: ModelSettings) -> None:
    """Add what a projector would hold."""
    weights, home = _weights_bytes(sight), tally.id_of_device(sight.device)
    total = _total_bytes(sight.file, batch_size(layout), flash_attention(settings))
    tally.weights[home] += weights
    if total is None:
        tally.estimated = True
    else:
        tally.compute[home] += max(total - weights, 0)


def _weights_bytes(sight: Sight) -> int:
    return sum(tensor.size_bytes for tensor in tensors_of(sight.file))


@cache
def _total_bytes(path: str, batch: int, flash: int) -> int | None:
    """Counted on the CPU, wherever the projector is to go.

    The engine's dry run of a projector does allocate. In RAM, pages that are never touched cost nothing; on a
    card it would take memory that is promised to another model, or abort for the lack of it.
    """
    usage = abi.projector_usage(
        mtmd._libmtmd, os.fsencode(path), _parameters(Sight(path, None), batch, flash)
    )
    if usage is not None and not usage.total_bytes:
        raise MoorageError(f"The engine cannot read the projector {Path(path).name}.", _REMEDY)
    return None if usage is None else usage.total_bytes


def _check_room(sight: Sight) -> None:
    """The engine aborts if it cannot allocate a projector's weights."""
    if sight.device is None:
        return
    device, needed = describe(sight.device), _weights_bytes(sight)
    if device.total_bytes and device.free_bytes < needed:
        raise OutOfMemoryError(
            f"The projector needs {format_bytes(needed)}, and {device.handle} has "
            f"{format_bytes(device.free_bytes)} free.",
            "Free some memory, or set `vision = false`.",
        )


def _parameters(sight: Sight, batch: int, flash: int) -> mtmd.mtmd_context_params:
    params: mtmd.mtmd_context_params = mtmd.mtmd_context_params_default()
    params.use_gpu = sight.device is not None  # Or it would take the first GPU, whatever the plan said.
    params.device = ctypes.c_void_p(sight.device)
    params.flash_attn_type = flash
    params.print_timings = False
    params.image_min_tokens, params.image_max_tokens = _token_limits(sight.file, batch)
    return params


@cache
def _token_limits(path: str, batch: int) -> tuple[int, int]:
    """The fewest and the most tokens of an image: it must fit one batch, if the model reads it at once."""

    def usage_with(most: int) -> abi.ProjectorUsage | None:
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = params.warmup = False
        params.image_max_tokens = most
        return abi.projector_usage(mtmd._libmtmd, os.fsencode(path), params)

    own = usage_with(_OWN_LIMIT)
    if own is None or not own.non_causal or own.image_max_tokens <= batch:
        return _OWN_LIMIT, _OWN_LIMIT
    capped = usage_with(batch)  # It fails if the batch is below the projector's own minimum.
    return _OWN_LIMIT if capped and capped.total_bytes else 1, batch
