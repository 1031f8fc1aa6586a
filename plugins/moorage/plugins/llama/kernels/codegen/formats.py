"""The types of weights. Each says how one of its blocks unpacks, for all the rows of a vector at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from moorage.plugins.llama.kernels.codegen.ir import F32, Value, select
from moorage.plugins.llama.kernels.codegen.rows import Rows, half_in

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each code."""
_EACH_BYTE = 0x01010101


class Group(NamedTuple):
    """Weights that share a scale. Each is `scale * (code - zero) + bias`, and a word holds four codes."""

    codes: list[Value]
    scale: Value
    bias: Value | None = None


@dataclass(frozen=True)
class Quantized:
    block_bytes: int
    block_columns: int
    unpack: Callable[[Rows], Iterator[Group]]
    largest: int
    """The largest code."""
    zero: int = 0
    biased: bool = False
    """Whether its groups have a bias. They then have no `zero`."""
    group_columns: int = 32
    table: tuple[int, ...] = ()
    """If there is one, `unpack` gives indices into it, and it holds `code - zero`."""


@dataclass(frozen=True)
class Floating:
    weight_bytes: int
    unpack: Callable[[Value], list[Value]]
    """The floats that a word holds."""


def _field(words: list[Value], first: int, count: int, place: int = 0) -> list[Value]:
    """From each byte, `count` bits from bit `first`, moved to bit `place`."""
    mask = (2**count - 1 << place) * _EACH_BYTE
    return [(word >> first - place if first > place else word << place - first) & mask for word in words]


def _joined(low: list[Value], high: list[Value]) -> list[Value]:
    return [left | right for left, right in zip(low, high, strict=True)]


def _nibbles(block: Rows, offset: int) -> list[Value]:
    """32 codes in 16 bytes, the first 16 in the low halves."""
    words = block.words(offset, 4)
    return _field(words, 0, 4) + _field(words, 4, 4)


def _with_fifth_bits(block: Rows, offset: int) -> list[Value]:
    """A bit for each of 32 codes, and then their nibbles."""
    fifths = block.words(offset, 4)[0]
    # The product puts four neighbouring bits in four bytes.
    spread = [(fifths >> 4 * word & 15) * 0x02040810 & 16 * _EACH_BYTE for word in range(8)]
    return _joined(_nibbles(block, offset + 4), spread)


def _q4_0(block: Rows) -> Iterator[Group]:
    yield Group(_nibbles(block, 2), block.half(0))


def _q4_1(block: Rows) -> Iterator[Group]:
    yield Group(_nibbles(block, 4), block.half(0), block.half(2))


def _q5_0(block: Rows) -> Iterator[Group]:
    yield Group(_with_fifth_bits(block, 2), block.half(0))


def _q5_1(block: Rows) -> Iterator[Group]:
    yield Group(_with_fifth_bits(block, 4), block.half(0), block.half(2))


def _q8_0(block: Rows) -> Iterator[Group]:
    yield Group([word ^ 128 * _EACH_BYTE for word in block.words(2, 8)], block.half(0))


def _mxfp4(block: Rows) -> Iterator[Group]:
    exponent = block.bits(0, 0, 8)  # The scale is 2 ** (exponent - 128), which is subnormal for 0 and 1.
    scale = select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    yield Group(_nibbles(block, 1), scale.view(F32))


def _iq4_xs(block: Rows) -> Iterator[Group]:
    step = block.half(0)
    for group in range(8):
        scale = block.bits(4, 4 * group, 4) | block.bits(2, 2 * group, 2) << 4
        yield Group(_nibbles(block, 8 + 16 * group), step * (scale - 32).to(F32))


def _k_groups(block: Rows, codes: Callable[[int], list[Value]]) -> Iterator[Group]:
    """Q4_K and Q5_K have six bits for each group's scale and minimum, packed into twelve bytes."""
    step, minimum_step = block.half(0), -block.half(2)

    def six_bits(offset: int, group: int, nibble: int) -> Value:
        if group < 4:
            return block.bits(offset + group, 0, 6).to(F32)
        return (block.bits(8 + group, nibble, 4) | block.bits(offset + group - 4, 6, 2) << 4).to(F32)

    for group in range(8):
        yield Group(codes(group), step * six_bits(4, group, 0), minimum_step * six_bits(8, group, 4))


def _k_nibbles(block: Rows, offset: int, group: int) -> list[Value]:
    return _field(block.words(offset + 32 * (group // 2), 8), 4 * (group % 2), 4)


def _q4_k(block: Rows) -> Iterator[Group]:
    return _k_groups(block, lambda group: _k_nibbles(block, 16, group))


def _q5_k(block: Rows) -> Iterator[Group]:
    return _k_groups(
        block, lambda group: _joined(_k_nibbles(block, 48, group), _field(block.words(16, 8), group, 1, 4))
    )


def _two_bits(block: Rows, offset: int, part: int, place: int = 0) -> list[Value]:
    """Two bits for each code of the `part`th 32, from 64 bytes."""
    return _field(block.words(offset + 32 * (part // 4), 8), 2 * (part % 4), 2, place)


def _q6_k(block: Rows) -> Iterator[Group]:
    step = block.half(208)
    for part in range(8):
        low = _field(block.words(64 * (part // 4) + 32 * (part % 2), 8), 4 * (part % 4 // 2), 4)
        codes = _joined(low, _two_bits(block, 128, part, 4))
        for half in range(2):
            yield Group(codes[4 * half : 4 * half + 4], step * block.signed_byte(192 + 2 * part + half).to(F32))


def _q3_k(block: Rows) -> Iterator[Group]:
    step = block.half(108)
    for group in range(16):
        part, start = group // 2, 4 * (group % 2)
        codes = _joined(_two_bits(block, 32, part), _field(block.words(0, 8), part, 1, 2))
        scale = block.bits(96 + group % 8, 4 * (group // 8), 4) | block.bits(104 + group % 4, 2 * (group // 4), 2) << 4
        yield Group(codes[start : start + 4], step * (scale - 32).to(F32))


def _q2_k(block: Rows) -> Iterator[Group]:
    step, minimum_step = block.half(80), -block.half(82)
    for group in range(16):
        start = 4 * (group % 2)
        scale, minimum = (block.bits(group, first, 4).to(F32) for first in (0, 4))
        yield Group(_two_bits(block, 16, group // 2)[start : start + 4], step * scale, minimum_step * minimum)


BFLOAT = Floating(2, lambda word: [(word << 16).view(F32), (word & 0xFFFF0000).view(F32)])

FORMATS: dict[str, Quantized | Floating] = {
    "F32": Floating(4, lambda word: [word.view(F32)]),
    "F16": Floating(2, lambda word: [half_in(word), half_in(word >> 16)]),
    "BF16": BFLOAT,
    "Q8_0": Quantized(34, 32, _q8_0, largest=255, zero=128),
    "Q5_1": Quantized(24, 32, _q5_1, largest=31, biased=True),
    "Q5_0": Quantized(22, 32, _q5_0, largest=31, zero=16),
    "Q4_1": Quantized(20, 32, _q4_1, largest=15, biased=True),
    "Q4_0": Quantized(18, 32, _q4_0, largest=15, zero=8),
    "Q6_K": Quantized(210, 256, _q6_k, largest=63, zero=32, group_columns=16),
    "Q5_K": Quantized(176, 256, _q5_k, largest=31, biased=True),
    "Q4_K": Quantized(144, 256, _q4_k, largest=15, biased=True),
    "Q3_K": Quantized(110, 256, _q3_k, largest=7, zero=4, group_columns=16),
    "Q2_K": Quantized(84, 256, _q2_k, largest=3, biased=True, group_columns=16),
    "IQ4_NL": Quantized(18, 32, _q4_0, largest=241, zero=128, table=_IQ4_VALUES),
    "IQ4_XS": Quantized(136, 256, _iq4_xs, largest=241, zero=128, table=_IQ4_VALUES),
    "MXFP4": Quantized(17, 32, _mxfp4, largest=24, zero=12, table=_FP4_VALUES),
}
