"""The `[plugins.kernels]` table, and the key that the plugin adds to a model's table."""

from typing import Literal

from moorage.sdk import Settings

InstructionSet = Literal["avx512_bf16", "avx512_vnni", "avx_vnni", "avx2", "dotprod"]


class KernelSettings(Settings, frozen=True, kw_only=True):
    instructions: InstructionSet | None = None
    """The instruction set that the kernels are compiled for. Unset, the best that the processor has."""


class ModelKernelSettings(Settings, frozen=True, kw_only=True):
    kernels: Literal["auto", "moorage", "engine"] = "auto"
    """Whose kernels compute on the CPU. `auto`: Moorage's, where they were timed the quicker."""
