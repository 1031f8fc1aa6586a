"""Which kernels there are, and which processors can run them. A test holds this against the generator."""

from moorage.plugins.llama.kernels.settings import InstructionSet
from moorage.plugins.llama.loading.cpu_kernels import ENCODER, ROW_WISE, attention_over

WEIGHT_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"),
    *("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
)
CACHE_TYPES = ("F16", "Q8_0")
WORK = (ENCODER, *WEIGHT_TYPES, *map(attention_over, CACHE_TYPES), ROW_WISE)
"""Of two kernels that accept a node, the earlier computes it."""

_AVX2 = {"avx2", "fma", "f16c", "bmi2"}
_AVX512 = {*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}

INSTRUCTION_SETS: dict[InstructionSet, set[str]] = {
    "avx512_bf16": {*_AVX512, "avx512bf16"},
    "avx512_vnni": _AVX512,
    "avx_vnni": {*_AVX2, "avxvnni"},
    "avx2": _AVX2,
    "dotprod": {"dotprod"},
}
"""The best first, each with the features that it needs, by LLVM's names."""
