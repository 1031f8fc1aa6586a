"""Turns an operation into an object file, with the three functions through which ggml calls it."""

import llvmlite.binding as llvm

from moorage.plugins.llama.kernels.codegen.attention import Attention
from moorage.plugins.llama.kernels.codegen.formats import FORMATS
from moorage.plugins.llama.kernels.codegen.graph import Operation, Team, Tensor
from moorage.plugins.llama.kernels.codegen.ir import I32, I64, Module, Value, as_value, select
from moorage.plugins.llama.kernels.codegen.matmul import MatMul
from moorage.plugins.llama.kernels.codegen.rowwise import RowWise
from moorage.plugins.llama.kernels.codegen.shorts import ShortArithmetic
from moorage.plugins.llama.kernels.codegen.targets import TARGETS, Target
from moorage.plugins.llama.kernels.codegen.tiles import arithmetic_for
from moorage.plugins.llama.loading.cpu_kernels import ENCODER, ROW_WISE


def compile_kernel(work: str, instructions: str) -> bytes:
    """`work` is one of `catalog.WORK`, and `instructions` one of `catalog.INSTRUCTION_SETS`."""
    target = TARGETS[instructions]
    return compile_module(_module(_operation(work, target)), target)


def compile_module(source: Module, target: Target) -> bytes:
    # Instructions stay in the order in which they were written. LLVM's scheduler would bunch the prefetches.
    llvm.set_option("moorage", "--enable-misched=false")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = "-".join([target.triple, *llvm.get_process_triple().split("-")[1:]])
    machine = llvm.Target.from_triple(triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(str(source.raw))
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _operation(work: str, target: Target) -> Operation:
    if work == ROW_WISE:
        return RowWise(target)
    if work == ENCODER:
        exact = arithmetic_for(target, FORMATS["F16"])
        return MatMul(
            ShortArithmetic(target) if target.multiplies_shorts else exact, "F16", takes_views=False
        )
    kind, _, attention = work.partition(" ")
    return Attention(target, kind) if attention else MatMul(arithmetic_for(target, FORMATS[kind]), kind)


def _module(operation: Operation) -> Module:
    """They are methods of ggml's `extra_buffer_type` and `tensor_traits`, so each first takes its object."""

    def get_tensor_traits(buffer_type: Value, node: Value) -> Value:
        return select(operation.accepts(Tensor(node)), buffer_type.address + 8, 0)  # The traits follow it.

    def work_size(_traits: Value, threads: Value, node: Value, size: Value) -> Value:
        count = threads.address.to(I32).to(I64)
        size.store(Team.own_bytes(count) + operation.scratch_bytes(Tensor(node), count))
        return as_value(1)

    def compute_forward(_traits: Value, params: Value, node: Value) -> Value:
        operation.compute(Tensor(node), Team(params))
        return as_value(1)

    module = Module()
    module.export("get_tensor_traits", 2, get_tensor_traits)
    module.export("work_size", 4, work_size)
    module.export("compute_forward", 3, compute_forward)
    return module
