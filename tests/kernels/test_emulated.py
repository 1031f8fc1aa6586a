"""Kernels for processors that this one may not be, under qemu-user.

It shows that they are right, not how quick.
"""

import ctypes
import mmap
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
ADDRESS, SIZE = 1 << 37, 64 * MIB  # far below where the system places Python's and the emulator's own memory


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A file, and its mapping at an address that is free in both processes."""
    image, libc = tmp_path_factory.mktemp("emulated") / "memory", ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    region = ctypes.c_void_p(ADDRESS), ctypes.c_size_t(SIZE)
    with image.open("w+b") as file:
        file.truncate(SIZE)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        assert libc.mmap(*region, access, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0)) == ADDRESS
    yield image, np.ctypeslib.as_array((ctypes.c_uint8 * SIZE).from_address(ADDRESS))
    libc.munmap(*region)


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("instructions", MACHINES)
def test_against_numpy(instructions, work, tools, shared, tmp_path):
    architecture, processor = MACHINES[instructions]
    compiler, emulator = tools(f"{architecture}-linux-gnu-gcc"), tools(f"qemu-{architecture}")
    code, program = tmp_path / "kernel.o", tmp_path / "program"
    image, memory = shared
    code.write_bytes(compile_kernel(work, instructions))
    subprocess.run(
        [compiler, "-static", "-pthread", Path(__file__).with_name("emulated.c"), code, "-o", program],
        check=True,
    )
    random = np.random.default_rng(0)
    cases = [case for _, case in known_answers(work, random)]
    cases += [random_case(random, work) for _ in range(10)]
    for case in cases:
        with closing(Graph(memory)) as graph:
            node = case.node(graph)
            graph.result(node)[:] = np.nan
            arguments = image, ADDRESS, SIZE, node, random.integers(1, 17)
            subprocess.run([emulator, "-cpu", processor, program, *map(str, arguments)], check=True)
            assert_close(graph.result(node), case.answer(), work)
