"""Tensors, described as extents of the source file and the steps that their bytes go through.

Describing one reads nothing and imports no numpy, so the server can do it; only a step does.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from moorage.sdk.gguf import TENSOR_TYPES

F32, F16, MXFP4 = 0, 1, 39

Step = Callable[[bytes], bytes]


class Extent(NamedTuple):
    offset: int
    size: int
    steps: tuple[Step, ...] = ()
    unit: int = 1
    """The steps take any multiple of this many bytes."""


class Weight(NamedTuple):
    shape: tuple[int, ...]
    """The innermost dimension first."""
    type_id: int
    extents: tuple[Extent, ...]

    def bytes_of(self, values: int) -> int:
        kind = TENSOR_TYPES[self.type_id]
        return values // kind.block_values * kind.block_bytes

    @property
    def size(self) -> int:
        return self.bytes_of(math.prod(self.shape))

    def rows(self, start: int, count: int) -> "Weight":
        (extent,), row = self.extents, self.bytes_of(self.shape[0])
        if not 0 <= start <= self.shape[1] - count:
            raise ValueError(f"a tensor has no row {start + count - 1}")
        part = extent._replace(offset=extent.offset + start * row, size=count * row)
        return Weight((self.shape[0], count), self.type_id, (part,))

    def cast(self, type_id: int = F32, *, plus: float = 0) -> "Weight":
        if type_id == self.type_id and not plus:
            return self
        step = partial(_cast, self.type_id, type_id, plus)
        return self._through(step, TENSOR_TYPES[self.type_id].block_values)._replace(type_id=type_id)

    def every_other(self, run: int, first: int, shape: tuple[int, ...]) -> "Weight":
        """Of each two runs of `run` values, the first or the second."""
        return self._through(partial(_every_other, self.bytes_of(run), first), 2 * run)._replace(shape=shape)

    def paired_for_rope(self, heads: int) -> "Weight":
        """Interleave the two halves of each head's rows."""
        width, head = self.shape[0], self.shape[1] // heads
        return self._through(partial(_interleave, self.bytes_of(width), head), width * head)

    def with_ggml_nibbles(self) -> "Weight":
        """MXFP4 with neighbours in one byte, as OpenAI packs it. In ggml a byte's values lie 16 apart."""
        return self._through(_repack_nibbles, TENSOR_TYPES[MXFP4].block_values)

    def _through(self, step: Step, values: int) -> "Weight":
        unit = self.bytes_of(values)
        extents = (
            extent._replace(steps=(*extent.steps, step), unit=math.lcm(extent.unit, unit))
            for extent in self.extents
        )
        return self._replace(extents=tuple(extents))


def stacked(parts: Sequence[Weight]) -> Weight:
    """Along a new outermost dimension."""
    if len({part.shape for part in parts}) != 1:
        raise ValueError("tensors that belong together are missing, or differ in shape")
    if len({part.type_id for part in parts}) > 1:  # Ollama quantises V, and leaves Q and K alone
        parts = [part.cast(F16) for part in parts]
    extents = tuple(extent for part in parts for extent in part.extents)
    return Weight((*parts[0].shape, len(parts)), parts[0].type_id, extents)


def joined(parts: Sequence[Weight]) -> Weight:
    """Along the outermost dimension."""
    *inner, outer = parts[0].shape
    return stacked(parts)._replace(shape=(*inner, outer * len(parts)))


def _cast(source: int, target: int, plus: float, data: bytes) -> bytes:
    import gguf
    import numpy as np

    values = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType(source))
    return bytes((values + np.float32(plus)).astype("<f4" if target == F32 else "<f2").data)


def _every_other(run: int, first: int, data: bytes) -> bytes:
    import numpy as np

    return np.frombuffer(data, np.uint8).reshape(-1, 2, run)[:, first].tobytes()


def _interleave(row: int, head: int, data: bytes) -> bytes:
    import numpy as np

    return np.frombuffer(data, np.uint8).reshape(-1, 2, head // 2, row).swapaxes(1, 2).tobytes()


def _repack_nibbles(data: bytes) -> bytes:
    import numpy as np

    blocks = np.frombuffer(data, np.uint8).reshape(-1, 17)
    scales, packed = blocks[:, :1], blocks[:, 1:]
    values = np.stack([packed & 15, packed >> 4], axis=2).reshape(-1, 32)
    return np.hstack([scales, values[:, :16] | values[:, 16:] << 4]).tobytes()
