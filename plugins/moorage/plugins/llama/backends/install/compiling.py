"""Runs CMake. The build folder is kept, so an interrupted build resumes where it stopped."""

import asyncio
import hashlib
import os
import re
import shutil
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from moorage.plugins.llama.backends.install.build_config import BuildConfig
from moorage.plugins.llama.bindings.linking import load_order
from moorage.sdk import GIB, MoorageError
from moorage.sdk.backends import BuildRecord, engine_version, module_name

_COMMON = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_NATIVE": "OFF",
    "GGML_CPU": "OFF",
    "GGML_CCACHE": "OFF",
    "GGML_ALL_WARNINGS": "OFF",
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",  # or the module would look for libraries in the build folder
    **{f"LLAMA_BUILD_{part}": "OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")},
}

_COUNT = re.compile(r"\[ *(\d+)(?:/([1-9]\d*)|%)\]")  # as ninja and make count
_MEMORY_PER_JOB = 2 * GIB


class Step(NamedTuple):
    stage: str
    percent: int = 0


class Build:
    """One build configuration, applied to one source tree."""

    def __init__(self, config: BuildConfig, source: Path, cache: Path, toolkit: Path | None = None) -> None:
        """`toolkit` is the folder that the user named, for the record."""
        self._config, self._toolkit = config, toolkit
        generator = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={config.ninja}"] if config.ninja else []
        search_path = {"CMAKE_INSTALL_RPATH": ";".join(["$ORIGIN", *map(str, config.libraries)])}
        definitions = [
            f"-D{key}={value}" for key, value in (_COMMON | search_path | config.definitions).items()
        ]
        self._arguments = ["-S", str(source), *generator, *definitions]
        key = hashlib.sha256(repr((self._arguments, config.toolkit)).encode()).hexdigest()[:12]
        self.folder = cache / f"build-{config.kind}-{key}"
        self.log = self.folder / "build.log"

    async def run(self, jobs: int) -> AsyncIterator[Step]:
        """Configure and compile. Closing the iterator stops the compiler."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / "build.lock").acquire(timeout=0)
        except Timeout as error:
            raise MoorageError(f"Another build is running in {self.folder}.", "Wait for it.") from error
        with held:
            self.log.write_bytes(b"")
            target = self._config.target
            stages = {
                "configuring": [*self._arguments, "-B", str(self.folder)],
                "compiling": ["--build", str(self.folder), "--config", "Release", "-t", target, f"-j{jobs}"],
            }
            for stage, arguments in stages.items():
                yield Step(f"{stage} {target}")
                async with aclosing(self._cmake(stage, arguments)) as lines:
                    async for line in lines:
                        if count := _COUNT.match(line):
                            yield Step(f"{stage} {target}", 100 * int(count[1]) // int(count[2] or 100))

    def export(self, folder: Path) -> None:
        """Put the module, and the record of how it was built, in `folder`."""
        name = module_name(self._config.kind)
        module = next((self.folder / "bin").rglob(name), None)
        if module is None:
            raise MoorageError(f"The build made no {name}.", f"See {self.log}.")
        folder.mkdir(parents=True, exist_ok=True)
        bundled = {library.name: library for library in self._config.bundled}
        preload = load_order(module, bundled.get) if bundled else []
        for file in (*preload, module):
            (folder / file.name).unlink(missing_ok=True)  # writing over it would crash whoever has it loaded
            shutil.copyfile(file, folder / file.name)
        record = BuildRecord(
            kind=self._config.kind,
            engine_version=engine_version(),
            architectures=self._config.architectures,
            toolkit=self._config.toolkit,
            toolkit_folder=str(self._toolkit or ""),
            built=datetime.now(UTC).isoformat(timespec="seconds"),
            files={file.name: file.stat().st_size for file in (*preload, module)},
            preload=tuple(library.name for library in preload),
        )
        record.write(folder)

    async def _cmake(self, stage: str, arguments: list[str]) -> AsyncGenerator[str]:
        pipe, merged = asyncio.subprocess.PIPE, asyncio.subprocess.STDOUT
        process = await asyncio.create_subprocess_exec(
            self._config.cmake, *arguments, stdout=pipe, stderr=merged, limit=2**24
        )
        assert process.stdout is not None
        tail: deque[str] = deque(maxlen=15)
        try:
            with self.log.open("ab", buffering=0) as log:
                async for raw in process.stdout:
                    log.write(raw)
                    tail.append(raw.decode(errors="replace").rstrip()[:300])
                    yield tail[-1]
            await process.wait()
        finally:
            if process.returncode is None:
                process.terminate()
        if process.returncode:
            last_lines = "\n".join(tail)
            raise MoorageError(
                f"CMake failed while {stage} {self._config.target}:\n{last_lines}\n",
                f"The whole log is {self.log}. No backend was changed; the same command resumes the build.",
            )


def default_jobs() -> int:
    """One job for each core, as far as memory goes: a GPU compiler takes up to 2 GiB."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not hasattr(os, "sysconf"):
        return cores
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(cores, memory // _MEMORY_PER_JOB))
