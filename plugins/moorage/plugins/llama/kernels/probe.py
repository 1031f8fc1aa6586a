"""The program that compiles kernels, proves them and times them. It writes a verdict a line.

It is a process of its own, as a wrong kernel may crash it.
"""

import sys

import msgspec

from moorage.plugins.llama.bindings import engine_log
from moorage.plugins.llama.kernels import linking
from moorage.plugins.llama.kernels.codegen.compiler import compile_kernel
from moorage.plugins.llama.kernels.proof import find_fault
from moorage.plugins.llama.kernels.trial import speedup
from moorage.plugins.llama.kernels.verdicts import Verdict


def judge(work: str, instructions: str, timed: bool) -> Verdict:
    code = compile_kernel(work, instructions)
    kernel = linking.link(code)
    if fault := find_fault(work, kernel):
        return Verdict(work=work, failure=fault)
    return Verdict(work=work, code=code, speedup=speedup(work, kernel) if timed else None)


def main(instructions: str, timed: str, *wanted: str) -> None:
    for work in wanted:
        with engine_log.capture(echo=False):
            verdict = judge(work, instructions, timed == "1")
        print(msgspec.json.encode(verdict).decode(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
