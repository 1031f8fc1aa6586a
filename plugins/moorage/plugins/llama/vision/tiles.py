"""Cuts images into the tiles that a projector reads.

Cut up, a small image can take a hundred megabytes. So a prompt holds only each image's file and the shape of
its tiles, which the engine tells from the size alone. The pixels are cut when the first tile is decoded, and
freed with the last; for an image in a cached prefix, never.
"""

import ctypes
import hashlib
import math
import threading
import weakref
from collections import OrderedDict
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moorage.plugins.llama.bindings.native import import_bindings
from moorage.plugins.llama.vision.pixels import read_pixels, read_size
from moorage.sdk import BadRequestError, Image, MoorageError

if TYPE_CHECKING:
    from llama_cpp import mtmd_cpp as mtmd
else:
    mtmd = import_bindings("mtmd_cpp")

_REMEMBERED_IMAGES = 4096
_LARGE_PIXELS = 4_000_000


class Chunks:
    """An image's tiles and the runs of tokens around them. Without `rgb`, they can only be counted."""

    def __init__(self, context: mtmd.mtmd_context_p, size: tuple[int, int], rgb: bytes | None = None) -> None:
        bitmap = mtmd.mtmd_bitmap_init(
            *size, ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
        )
        chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
        assert bitmap and chunks
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, chunks)
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        status = mtmd.mtmd_tokenize(
            context, chunks, ctypes.pointer(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1
        )
        mtmd.mtmd_bitmap_free(bitmap)
        if status != 0:
            cause = f"This model cannot take an image of {size[0]} by {size[1]} pixels."
            raise BadRequestError(cause, "Scale or crop it.", field="images")
        found = (mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks)))
        self.items = [chunk for chunk in found if chunk]
        self.sizes: list[int] = [mtmd.mtmd_input_chunk_get_n_tokens(chunk) for chunk in self.items]


@dataclass(eq=False)
class _Picture:
    image: Image
    sizes: list[int]
    last_tile: int = 0
    chunks: Chunks | None = None


@dataclass(frozen=True)
class Tile:
    """Implements `Media`."""

    picture: _Picture
    index: int
    tokens: int
    digest: bytes


class Tiler:
    def __init__(self, context: mtmd.mtmd_context_p, batch: int) -> None:
        self._context, self._batch = context, batch
        self._sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()
        """The sizes of valid images, by digest, because a conversation sends each again at every turn."""
        self._unpacking = threading.Lock()
        """Large images are unpacked one at a time."""

    def least_tokens(self, image: Image) -> int:
        with suppress(BadRequestError):
            width, height = read_size(image.data)
            return min(sum(Chunks(self._context, size).sizes) for size in {(width, height), (height, width)})
        return 0

    def tokenize(self, image: Image) -> list[int | Tile]:
        """The image's tiles and the tokens around them, from its size alone. Any thread may call it."""
        digest = hashlib.sha256(image.data).digest()
        chunks = Chunks(self._context, self._upright_size(image, digest))
        picture, items = _Picture(image, chunks.sizes), list[int | Tile]()
        for index, (chunk, size) in enumerate(zip(chunks.items, chunks.sizes, strict=True)):
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                items += mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(ctypes.c_size_t()))[
                    :size
                ]
            elif size > self._batch and mtmd.mtmd_decode_use_non_causal(self._context, chunk):
                raise BadRequestError(  # Tokens that all attend to one another must be decoded together.
                    f"An image is read as {size} tokens at once, and the batch holds {self._batch}.",
                    f"Set `batch` and `context` to at least {size}.",
                    field="images",
                )
            else:
                picture.last_tile = index
                items.append(Tile(picture, index, size, digest + index.to_bytes(4)))
        return items

    def preprocess(self, tile: Tile) -> Chunks:
        """The chunks that hold the tile's pixels. Keep them alive while the tile is decoded."""
        picture = tile.picture
        if (chunks := picture.chunks) is None:
            pixels = read_pixels(picture.image.data)
            chunks = Chunks(self._context, pixels.size, pixels.tobytes())
            if chunks.sizes != picture.sizes:
                raise MoorageError(
                    "The engine cut an image otherwise than it had counted.", "Scale or crop it."
                )
        picture.chunks = None if tile.index == picture.last_tile else chunks
        return chunks

    def _upright_size(self, image: Image, digest: bytes) -> tuple[int, int]:
        if (size := self._sizes.get(digest)) is None:
            with self._unpacking if math.prod(read_size(image.data)) > _LARGE_PIXELS else nullcontext():
                size = self._sizes[digest] = read_pixels(image.data).size
            if len(self._sizes) > _REMEMBERED_IMAGES:
                self._sizes.popitem(last=False)
        return size
