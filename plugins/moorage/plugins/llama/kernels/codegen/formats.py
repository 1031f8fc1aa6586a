"""The types of weights. Each says how one of its blocks unpacks, for all the rows of a vector at once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from operator import or_
from typing import NamedTuple

from moorage.plugins.llama.kernels.codegen.ir import F16, F32, I8, I16, I32, Value, constant, select, shuffle
from moorage.plugins.llama.kernels.codegen.rows import Rows

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each code."""
_EACH_BYTE = 0x01010101


class Group(NamedTuple):
    """Weights that share a scale. Each is `scale * (code - zero) + bias`, and a word holds four codes."""

    codes: Iterator[Value]
    """Each is worked out only as it is needed, so that it takes a register for no longer."""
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


def _halves(word: Value) -> list[Value]:
    halves = word.view(I16)
    apart = shuffle(halves, halves, [*range(0, halves.lanes, 2), *range(1, halves.lanes, 2)])
    return [each.view(F16).to(F32) for each in apart.split(word.lanes)]


def _field(words: Iterable[Value], first: int, count: int, place: int = 0) -> Iterator[Value]:
    """From each byte, `count` bits from bit `first`, moved to bit `place`."""
    mask = (2**count - 1 << place) * _EACH_BYTE
    return ((word >> first - place if first > place else word << place - first) & mask for word in words)


def _byte(words: list[Value], index: int) -> Value:
    """One of their bytes, without a sign, as a float."""
    source = words[index // 4].view(I8)
    lanes = [lane + index % 4 if lane % 4 == 0 else source.lanes for lane in range(source.lanes)]
    return shuffle(source, constant(source.type, 0), lanes).view(I32).to(F32)


def _joined(low: Iterable[Value], high: Iterable[Value]) -> Iterator[Value]:
    return map(or_, low, high)


def _nibbles(block: Rows, offset: int) -> Iterator[Value]:
    """32 codes in 16 bytes, the first 16 in the low halves."""
    words = block.words(offset, 4)
    return chain(_field(words, 0, 4), _field(words, 4, 4))


def _with_fifth_bits(block: Rows, offset: int) -> Iterator[Value]:
    """A bit for each of 32 codes, and then their nibbles."""
    fifths = block.words(offset, 4)[0]
    # The product puts four neighbouring bits in four bytes.
    spread = ((fifths >> 4 * word & 15) * 0x02040810 & 16 * _EACH_BYTE for word in range(8))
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
    yield Group((word ^ 128 * _EACH_BYTE for word in block.words(2, 8)), block.half(0))


def _mxfp4(block: Rows) -> Iterator[Group]:
    exponent = block.bits(0, 0, 8)  # The scale is 2 ** (exponent - 128), which is subnormal for 0 and 1.
    scale = select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    yield Group(_nibbles(block, 1), scale.view(F32))


def _iq4_xs(block: Rows) -> Iterator[Group]:
    step = block.half(0)
    for group in range(8):
        scale = block.bits(4, 4 * group, 4) | block.bits(2, 2 * group, 2) << 4
        yield Group(_nibbles(block, 8 + 16 * group), step * (scale - 32).to(F32))


def _k_groups(block: Rows, codes: Callable[[int], Iterator[Value]]) -> Iterator[Group]:
    """Q4_K and Q5_K have six bits for each group's scale and minimum, packed into twelve bytes."""
    step, minimum_step = block.half(0), -block.half(2)
    _, *low, high = ([word] for word in block.words(0, 4))
    scales, minimums = (
        [*_field(words, 0, 6), *_joined(_field(high, nibble, 4), _field(words, 6, 2, 4))]
        for words, nibble in zip(low, (0, 4), strict=True)
    )
    for group in range(8):
        yield Group(codes(group), step * _byte(scales, group), minimum_step * _byte(minimums, group))


def _k_nibbles(block: Rows, offset: int, group: int) -> Iterator[Value]:
    return _field(block.words(offset + 32 * (group // 2), 8), 4 * (group % 2), 4)


def _q4_k(block: Rows) -> Iterator[Group]:
    return _k_groups(block, lambda group: _k_nibbles(block, 16, group))


def _q5_k(block: Rows) -> Iterator[Group]:
    return _k_groups(
        block, lambda group: _joined(_k_nibbles(block, 48, group), _field(block.words(16, 8), group, 1, 4))
    )


def _two_bits(block: Rows, offset: int, part: int, place: int = 0) -> Iterator[Value]:
    """Two bits for each code of the `part`th 32, from 64 bytes."""
    return _field(block.words(offset + 32 * (part // 4), 8), 2 * (part % 4), 2, place)


def _q6_k(block: Rows) -> Iterator[Group]:
    step = block.half(208)
    for part in range(8):
        low = _field(block.words(64 * (part // 4) + 32 * (part % 2), 8), 4 * (part % 4 // 2), 4)
        codes = _joined(low, _two_bits(block, 128, part, 4))
        for half in range(2):
            yield Group(islice(codes, 4), step * block.signed_byte(192 + 2 * part + half).to(F32))


def _q3_k(block: Rows) -> Iterator[Group]:
    step = block.half(108)
    for part in range(8):
        codes = _joined(_two_bits(block, 32, part), _field(block.words(0, 8), part, 1, 2))
        for group in (2 * part, 2 * part + 1):
            low, high = (
                block.bits(96 + group % 8, 4 * (group // 8), 4),
                block.bits(104 + group % 4, 2 * (group // 4), 2),
            )
            yield Group(islice(codes, 4), step * ((low | high << 4) - 32).to(F32))


def _q2_k(block: Rows) -> Iterator[Group]:
    step, minimum_step = block.half(80), -block.half(82)
    for part in range(8):
        codes = _two_bits(block, 16, part)
        for group in (2 * part, 2 * part + 1):
            scale, minimum = (block.bits(group, first, 4).to(F32) for first in (0, 4))
            yield Group(islice(codes, 4), step * scale, minimum_step * minimum)


FLOAT = Floating(4, lambda word: [word.view(F32)])
BFLOAT = Floating(2, lambda word: [(word << 16).view(F32), (word & 0xFFFF0000).view(F32)])

FORMATS: dict[str, Quantized | Floating] = {
    "F32": FLOAT,
    "F16": Floating(2, _halves),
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
