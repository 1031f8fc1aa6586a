"""Decides, for each kind of work, between Moorage's kernel and the engine's."""

import platform
from collections.abc import Collection, Sequence
from functools import cached_property

import llvmlite
import llvmlite.binding as llvm

from moorage.plugins.llama.bindings import abi, devices, ggml
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.kernels import linking
from moorage.plugins.llama.kernels.catalog import INSTRUCTION_SETS, WORK
from moorage.plugins.llama.kernels.layouts import Tensor
from moorage.plugins.llama.kernels.settings import InstructionSet, KernelSettings, ModelKernelSettings
from moorage.plugins.llama.kernels.verdicts import Verdict, Verdicts
from moorage.plugins.llama.loading.cpu_kernels import CpuKernels
from moorage.sdk import Kernel, ModelSettings, Problem
from moorage.sdk.backends import engine_version

_REMEDY = (
    "`moorage doctor` tries it again. If it still fails, undo any overclocking, and report it; "
    'kernels = "engine" does without it.'
)


def runnable_instruction_sets() -> list[InstructionSet]:
    """Those that this processor and its system allow, the best first."""
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    return [name for name, needed in INSTRUCTION_SETS.items() if needed <= features]


class GeneratedKernels(CpuKernels):
    def __init__(self, home: str, settings: KernelSettings, probe_seconds: float) -> None:
        super().__init__()
        self._home, self._wanted, self._probe_seconds = home, settings.instructions, probe_seconds

    def choose(
        self, work: Collection[str], settings: ModelSettings, *, retry: bool = False
    ) -> tuple[Kernel, ...]:
        mode = settings.plugin_settings(ModelKernelSettings).kernels
        if mode == "engine":
            return tuple(Kernel(work=each, detail='kernels = "engine"') for each in work)
        if mode == "auto" and not settings.kernel_trials:
            why = 'kernel_trials = false; kernels = "moorage" needs no trial'
            return tuple(Kernel(work=each, detail=why) for each in work)
        if obstacle := self._obstacle():
            message = f"The config asks for Moorage's CPU kernels, but {obstacle}. The engine's are used."
            remedy = "Remove `kernels` and `instructions` from the config."
            unmet = Problem(code="kernels_unavailable", message=message, remedy=remedy, severity="notice")
            problem = unmet if mode == "moorage" or self._wanted else None
            return tuple(Kernel(work=each, detail=obstacle, problem=problem) for each in work)
        verdicts = self._verdicts.get(
            [each for each in work if each in WORK], timed=mode == "auto", retry=retry
        )
        return tuple(self._judge(each, verdicts.get(each), timed=mode == "auto") for each in work)

    def survey(self, settings: ModelSettings) -> tuple[Kernel, ...]:
        return self.choose(WORK, settings, retry=True)

    def activate(self, kernels: Sequence[Kernel]) -> None:
        work = sorted((kernel.work for kernel in kernels if kernel.by == "moorage"), key=WORK.index)
        verdicts = self._verdicts.get(work, timed=False).values() if work else ()
        if linking.can_join():
            linking.activate([linking.link(verdict.code) for verdict in verdicts])

    def prepare_context(self, context: int) -> None:
        """Attention finds the position of each cell through the keys' `extra`, which is free in RAM."""
        for address, positions in abi.cell_positions(llama.llama_get_memory(context)):
            keys = Tensor.from_address(address)
            if keys.buffer and ggml.buffer_is_host(keys.buffer) and not keys.extra:
                keys.extra = positions

    @cached_property
    def _instructions(self) -> InstructionSet | None:
        return next((name for name in runnable_instruction_sets() if self._wanted in (None, name)), None)

    @cached_property
    def _verdicts(self) -> Verdicts:
        cpu = devices.describe(ggml.device_of_type(ggml.DeviceType.CPU) or 0)
        machine = cpu.name, llvm.get_host_cpu_name(), cpu.features, engine_version(), llvmlite.__version__
        return Verdicts(self._home, self._instructions or "", machine, self._probe_seconds)

    def _obstacle(self) -> str:
        """Why none of Moorage's kernels can run here, if none can."""
        if not linking.can_join():
            return f"the engine's build for {platform.system()} takes no other kernels"
        try:
            llvm.check_jit_execution()
        except OSError:
            return "the system does not let this process run code that it has made"
        if self._instructions is None:
            return f"this processor lacks {self._wanted or 'AVX2, or the dot product of Arm'}"
        return ""

    def _judge(self, work: str, verdict: Verdict | None, *, timed: bool) -> Kernel:
        if verdict is None:
            return Kernel(work=work, detail="Moorage has none")
        if verdict.failure:
            message = f"Moorage's {self._instructions} kernel for {work} {verdict.failure}."
            problem = Problem(
                code="kernel_failed", message=f"{message} The engine's is used.", remedy=_REMEDY
            )
            return Kernel(work=work, detail="Moorage's failed its proof", problem=problem)
        if timed and (verdict.speedup or 0) <= 1:
            return Kernel(work=work, detail="timed the quicker")
        return Kernel(work=work, by="moorage", detail=self._instructions or "")
