"""Kernels for processors that this one may not be, under qemu-user.

It shows that they are right, not how quick.
"""

import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from moorage.plugins.llama.kernels.catalog import WORK
from moorage.plugins.llama.kernels.codegen.compiler import compile_kernel
from moorage.plugins.llama.kernels.nodes import Graph
from moorage.plugins.llama.kernels.proof import known_answers
from moorage.sdk import MIB
from tests.kernels.cases import assert_close, random_case

pytestmark = pytest.mark.slow

MACHINES = {"dotprod": ("aarch64", "cortex-a76"), "avx2": ("x86_64", "Haswell")}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("instructions", MACHINES)
def test_against_numpy(instructions, work, tools, tmp_path):
    architecture, processor = MACHINES[instructions]
    compiler, emulator = tools(f"{architecture}-linux-gnu-gcc"), tools(f"qemu-{architecture}")
    code, program, image = (tmp_path / name for name in ("kernel.o", "program", "memory"))
    code.write_bytes(compile_kernel(work, instructions))
    subprocess.run(
        [compiler, "-static", "-pthread", Path(__file__).with_name("emulated.c"), code, "-o", program],
        check=True,
    )
    random = np.random.default_rng(0)
    cases = [case for _, case in known_answers(work, random)]
    cases += [random_case(random, work) for _ in range(10)]
    memory = np.memmap(image, np.uint8, "w+", shape=64 * MIB)
    for case in cases:
        with closing(Graph(memory)) as graph:
            node = case.node(graph)
            graph.result(node)[:] = np.nan
            arguments = image, memory.ctypes.data, memory.nbytes, node, random.integers(1, 17)
            subprocess.run([emulator, "-cpu", processor, program, *map(str, arguments)], check=True)
            assert_close(graph.result(node), case.answer(), work)
