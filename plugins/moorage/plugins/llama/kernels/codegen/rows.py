"""Reads several rows of a matrix at once, one in each lane.

Weights stay as the file has them. They are transposed in registers, four bytes at a time, so that a dot
product never has to add across lanes.
"""

from collections.abc import Sequence

from moorage.plugins.llama.kernels.codegen.ir import F16, F32, I16, I32, Value, concatenate, shuffle, vector

_LEAST_WORDS, _MOST_WORDS = 4, 8
"""That are read from a row at once."""


class Rows:
    """The same `size` bytes of each of a vector's rows. Nothing beyond them is read."""

    def __init__(self, starts: Sequence[Value], size: int) -> None:
        self._starts, self._size = starts, size
        self._read: dict[tuple[int, int], list[Value]] = {}

    def words(self, offset: int, count: int) -> list[Value]:
        """A vector for each of `count` words from `offset`. `count` is a power of two, and at least 4."""
        width = min(count, len(self._starts), _MOST_WORDS)
        return [
            word
            for start in range(offset, offset + 4 * count, 4 * width)
            for word in self._piece(start, width)
        ]

    def bits(self, offset: int, first: int, count: int) -> Value:
        """An unsigned field of the bytes from `offset`, which lies within one word of their piece."""
        start = min(offset - offset % 16, self._size - 4 * _LEAST_WORDS)
        word, shift = divmod(8 * (offset - start) + first, 32)
        assert shift + count <= 32
        return self._piece(start, _LEAST_WORDS)[word] >> shift & ((1 << count) - 1)

    def signed_byte(self, offset: int) -> Value:
        return (self.bits(offset, 0, 8) << 24).signed_shift(24)

    def half(self, offset: int) -> Value:
        return half_in(self.bits(offset, 0, 16))

    def _piece(self, offset: int, width: int) -> list[Value]:
        assert offset + 4 * width <= self._size
        if (offset, width) not in self._read:
            pieces = [(start + offset).load(vector(I32, width)) for start in self._starts]
            self._read[offset, width] = transpose([concatenate(pieces[row::width]) for row in range(width)])
        return self._read[offset, width]


def half_in(words: Value) -> Value:
    """The F16 in the low half of each word, as a float."""
    return words.to(I16).view(F16).to(F32)


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Of `n` vectors, transpose each square of `n` lanes.

    Each shuffle is one instruction on x86 and on Arm.
    """
    lanes, result = vectors[0].lanes, list(vectors)
    evens = [lane - lane % 4 + 2 * (lane % 2) + lanes * (lane % 4 // 2) for lane in range(lanes)]
    for step in (2**power for power in range(len(vectors).bit_length() - 1)):
        if step < 4:
            low, high = evens, [lane + 1 for lane in evens]
        else:
            low = [lane - step + lanes if lane & step else lane for lane in range(lanes)]
            high = [lane + step for lane in low]
        for first in (index for index in range(len(result)) if not index & step):
            pair = result[first], result[first + step]
            result[first], result[first + step] = shuffle(*pair, low), shuffle(*pair, high)
    return result
