"""The instruction sets. Each has a width, a dot product, and tiles that fill its registers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from moorage.plugins.llama.kernels.codegen.ir import (
    BF16,
    F32,
    I8,
    I16,
    I32,
    Type,
    Value,
    call,
    constant,
    pinned,
    vector,
)

_LARGEST_INPUT = 127


class Shape(NamedTuple):
    """Of a tile, whose sums stay in registers: so many vectors of weight rows, by so many tokens."""

    vectors: int
    tokens: int


class Target(ABC):
    triple: str
    cpu: str
    features: str
    """These three are LLVM's. They name a class of processors, so that all of the class run the same code."""
    lanes: int
    integer_tile: Shape
    float_tile: Shape
    attention_tile: Shape
    streamed_tokens: int
    """The most tokens for which weights are multiplied as they are unpacked, with no panel."""
    multiplies_bfloats = False
    multiplies_shorts = False

    @property
    def floats(self) -> Type:
        return vector(F32, self.lanes)

    @property
    def words(self) -> Type:
        return vector(I32, self.lanes)

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    def takes_signed(self, largest: int) -> bool:
        """Whether `dot` wants weights with their sign, rather than as codes from 0 to `largest`."""
        return False

    @abstractmethod
    def dot(self, total: Value, weights: Value, inputs: Value, largest: int) -> Value:
        """Add to each lane the products of its four bytes of weights with its four signed bytes of inputs."""

    def run_length(self, largest: int) -> int:
        """How many products `dot` can add up, starting from zero, before `widen` must take their total."""
        return 0

    def widen(self, total: Value, run: Value) -> Value:
        return total + run

    @abstractmethod
    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte, which is under 16, with that entry of the table."""

    def dot_bfloats(self, total: Value, weights: Value, inputs: Value) -> Value:
        """Add to each lane the products of its two BF16 weights with its two BF16 inputs."""
        raise NotImplementedError

    def dot_shorts(self, total: Value, weights: Value, inputs: Value) -> Value:
        """The same for 16-bit integers."""
        raise NotImplementedError


class Avx2(Target):
    triple, cpu, features = "x86_64", "x86-64-v3", ""
    lanes = 8
    integer_tile, float_tile, attention_tile = Shape(2, 4), Shape(2, 6), Shape(2, 6)
    streamed_tokens = 6
    multiplies_shorts = True

    def takes_signed(self, largest: int) -> bool:
        return largest > _LARGEST_INPUT  # Two products with such codes would overflow 16 bits.

    def dot(self, total: Value, weights: Value, inputs: Value, largest: int) -> Value:
        weights, inputs = weights.view(I8), inputs.view(I8)
        if self.takes_signed(largest):  # The instruction wants one side unsigned, so the sign moves across.
            weights, inputs = (
                call("llvm.x86.avx2.psign.b", each.type, each, weights) for each in (weights, inputs)
            )
        pairs = call("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), weights, inputs)
        # LLVM would put the additions off until the last product, and run out of registers.
        return pinned((total.view(I16) + pairs).view(I32), "x")

    def run_length(self, largest: int) -> int:
        return max(2**15 // (2 * largest * _LARGEST_INPUT), 1)

    def widen(self, total: Value, run: Value) -> Value:
        return self.dot_shorts(total, run, constant(vector(I16, 16), 1))

    def dot_shorts(self, total: Value, weights: Value, inputs: Value) -> Value:
        pairs = call("llvm.x86.avx2.pmadd.wd", self.words, weights.view(I16), inputs.view(I16))
        return pinned(total + pairs, "x")

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return _byte_shuffle("llvm.x86.avx2.pshuf.b", table, indices)


class AvxVnni(Target):
    triple, cpu, features = "x86_64", "x86-64-v3", "+avxvnni"
    lanes = 8
    integer_tile, float_tile, attention_tile = Shape(2, 5), Shape(2, 6), Shape(2, 6)
    streamed_tokens = 6
    multiplies_shorts = True

    def dot_shorts(self, total: Value, weights: Value, inputs: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}"
        return call(name, self.words, total, weights.view(I16), inputs.view(I16))

    def dot(self, total: Value, weights: Value, inputs: Value, largest: int) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return call(name, self.words, total, weights.view(I8), inputs.view(I8))

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return _byte_shuffle("llvm.x86.avx2.pshuf.b", table, indices)


class Avx512Vnni(AvxVnni):
    cpu, features = "x86-64-v4", "+avx512vnni"
    lanes = 16
    integer_tile, float_tile, attention_tile = Shape(2, 6), Shape(4, 6), Shape(2, 12)
    streamed_tokens = 8

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return _byte_shuffle("llvm.x86.avx512.pshuf.b.512", table, indices)


class Avx512Bf16(Avx512Vnni):
    features = "+avx512vnni,+avx512bf16"
    multiplies_bfloats = True

    def dot_bfloats(self, total: Value, weights: Value, inputs: Value) -> Value:
        return call(
            "llvm.x86.avx512bf16.dpbf16ps.512", self.floats, total, weights.view(BF16), inputs.view(BF16)
        )


class ArmDotProduct(Target):
    triple, cpu, features = "aarch64", "generic", "+v8.2a,+dotprod"
    lanes = 4
    integer_tile, float_tile, attention_tile = Shape(4, 3), Shape(4, 6), Shape(4, 6)
    streamed_tokens = 8

    def takes_signed(self, largest: int) -> bool:
        return True

    def dot(self, total: Value, weights: Value, inputs: Value, largest: int) -> Value:
        return call(
            "llvm.aarch64.neon.sdot.v4i32.v16i8", self.words, total, weights.view(I8), inputs.view(I8)
        )

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return _byte_shuffle("llvm.aarch64.neon.tbl1.v16i8", table, indices)


def _byte_shuffle(instruction: str, table: Sequence[int], indices: Value) -> Value:
    indices = indices.view(I8)
    return call(
        instruction, indices.type, constant(indices.type, [*table] * (indices.lanes // 16)), indices
    ).view(I32)


TARGETS: dict[str, Target] = {
    "avx512_bf16": Avx512Bf16(),
    "avx512_vnni": Avx512Vnni(),
    "avx_vnni": AvxVnni(),
    "avx2": Avx2(),
    "dotprod": ArmDotProduct(),
}
