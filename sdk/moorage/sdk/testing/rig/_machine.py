"""A simulated machine: its cards, its driver, its backends and its faults."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal
from uuid import uuid4

from moorage.sdk import MoorageError, backends
from moorage.sdk.backends._engine import engine_libraries
from moorage.sdk.testing.rig import _compiling as compiling
from moorage.sdk.testing.rig import _sysfs as sysfs
from moorage.sdk.testing.rig._cards import Card
from moorage.sdk.testing.rig._ledger import Use, read_pages

Stage = Literal[
    "init",
    "context",
    "memory",
    "nvml",
    "load",
    "alloc",
    "kernel",
    "attention",
    "cache",
    "copy",
    "realloc",
    "release",
]
"""Where a fault strikes: starting the NVIDIA driver, opening a context, asking for free memory, starting
NVML; or, in the module, loading, allocating and computing. The rest slip past validation: computing
attention, writing a quantised cache, copying between cards, allocating after a large buffer was freed, and
taking a dead process's memory back."""

Effect = Literal["hang", "crash", "wrong"] | int
"""A number is the error that the call returns. `wrong` is for a kernel's answer, or a copy."""

Damage = Literal["empty", "truncated", "dependency"]

_PLACEHOLDER = b"<the build goes here>".ljust(512, b"\0")  # `simulated_build` in module.c
_ANY_CARD = -1


class Rig:
    """Start a process with `environment` and `config`, and it finds this machine.

    Cards, backends and faults may all be changed while it runs.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.libraries = folder / "lib"
        self.backends = folder / "backends"
        self.root = folder / "root"
        """Stands for `/`: it holds `sys/`, `dev/` and `opt/rocm/`."""
        self.cards: list[Card] = []
        search_path = filter(None, [str(self.libraries), os.environ.get("LD_LIBRARY_PATH")])
        self.environment = {"SIMULATED_MACHINE": str(folder), "LD_LIBRARY_PATH": ":".join(search_path)}
        self._facts: list[str] = []
        self._faults: list[str] = []
        for part in (self.libraries, self.backends, self.root, folder / "ledger", folder / "tickets"):
            part.mkdir(parents=True, exist_ok=True)
        for shared in ("ledger", "tickets"):
            (folder / shared).chmod(0o777)  # a test may run the server as another user

    @property
    def config(self) -> str:
        """The tables that point Moorage at this machine, as TOML."""
        paths, root = json.dumps([str(self.backends)]), json.dumps(str(self.root))
        return f"[backends]\npaths = {paths}\n[plugins.cuda]\nroot = {root}\n[plugins.rocm]\nroot = {root}\n"

    def plug(
        self, *cards: Card, driver: str = "12.4", nvml: bool = True, weightless: bool = False
    ) -> list[Card]:
        """Replace the cards, and return them with their UUIDs and PCI addresses.

        With `weightless`, large weights are counted but not kept, so a hollow model loads in little RAM.
        """
        self.cards = [card.in_slot(index) for index, card in enumerate(cards)]
        major, minor = map(int, driver.split("."))
        self._facts = [f"driver {major * 1000 + minor * 10}", f"weightless {int(weightless)}"]
        self._facts += [card.line() for card in self.cards]
        self._publish()
        sysfs.write_tree(self.root, self.cards)
        nvidia = any(not card.amd for card in self.cards)
        self._install(compiling.DRIVER, nvidia)
        self._install(compiling.NVML, nvidia and nvml)
        return self.cards

    def remove_driver(self) -> None:
        """Leave the NVIDIA cards on the PCI bus, with no library to reach them."""
        self._install(compiling.DRIVER, False)
        self._install(compiling.NVML, False)

    def add_backend(
        self,
        name: str = "cuda",
        architectures: Sequence[str] = ("8.6",),
        *,
        kind: Literal["cuda", "rocm"] = "cuda",
        engine_version: str | None = None,
        damage: Damage | None = None,
        reverse: bool = False,
        described: bool = True,
    ) -> Path:
        """Make or replace a backend's folder. `reverse` lists cards backwards; `described` adds a record."""
        folder = self.backends / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if damage == "empty":
            return folder
        template = compiling.NEEDY_MODULE if damage == "dependency" else compiling.MODULE
        module = _make_module(template, kind, name, architectures, reverse)
        kept = len(module) // 3 if damage == "truncated" else len(module)
        (folder / backends.module_name(kind)).write_bytes(module[:kept])
        if described:
            record = backends.BuildRecord(
                kind=kind,
                engine_version=engine_version or backends.engine_version(),
                architectures=tuple(architectures),
                files={backends.module_name(kind): len(module)},
            )
            record.write(folder)
        if kind == "rocm":
            self._add_rocblas_kernels(architectures)
        return folder

    def prebuilt_module(self, architectures: Sequence[str] = ("8.6",), name: str = "prebuilt") -> bytes:
        """A CUDA module as in a prebuilt wheel: made to be linked in, and needing `libcublas.so.99`."""
        module = _make_module(compiling.NEEDY_MODULE, "cuda", name, architectures, reverse=False)
        return module.replace(b"ggml_backend_init\0", b"ggml_backend_none\0")

    def link_backend(self, architectures: Sequence[str] = ("8.6",), *, damage: Damage | None = None) -> None:
        """Give processes started from now on an engine with CUDA linked in, like a prebuilt wheel's."""
        installed = engine_libraries()
        if installed is None:
            raise MoorageError("The engine is not installed.", "Install Moorage again.")
        folder = self.folder / "engine"
        shutil.copytree(installed, folder, dirs_exist_ok=True)
        for copy in folder.glob("libggml.so*"):
            shutil.copyfile(compiling.linked_registry(), copy)
        template = compiling.NEEDY_MODULE if damage == "dependency" else compiling.MODULE
        module = _make_module(template, "cuda", "cuda-builtin", architectures, reverse=False)
        (folder / compiling.MODULE).write_bytes(module)
        self.environment |= {"LLAMA_CPP_LIB_PATH": str(folder), "MTMD_CPP_LIB": str(folder)}

    def fail(
        self,
        stage: Stage,
        how: Effect,
        card: int | None = None,
        backend: str | None = None,
        once: bool = False,
    ) -> None:
        """Add a fault, for one card (by its index) or one backend (by its name) if those are given."""
        ticket = uuid4().hex if once else "-"
        if once:
            (self.folder / "tickets" / ticket).touch()
        which = _ANY_CARD if card is None else card
        self._faults.append(f"fault {stage} {how} {which} {backend or '*'} {ticket}")
        self._publish()

    def heal(self) -> None:
        """Take away every fault. A process that already hangs goes on hanging."""
        self._faults.clear()
        self._publish()

    def ledger(self, pid: int | None = None) -> dict[int, Use]:
        """What was really done on each card, by its index: by one process, or by all."""
        return read_pages((self.folder / "ledger").glob("*" if pid is None else str(pid)), len(self.cards))

    def _publish(self) -> None:
        draft = self.folder / "machine.new"
        draft.write_text("\n".join([*self._facts, *self._faults, ""]))
        draft.replace(self.folder / "machine")  # so that no reader sees half of it

    def _install(self, library: str, wanted: bool) -> None:
        target = self.libraries / library
        if not wanted:
            target.unlink(missing_ok=True)
        elif not target.exists():  # rewriting a library would crash whoever has it mapped
            shutil.copyfile(compiling.stand_ins() / library, target)

    def _add_rocblas_kernels(self, architectures: Sequence[str]) -> None:
        folder = self.root / "opt/rocm/lib/rocblas/library"
        folder.mkdir(parents=True, exist_ok=True)
        for architecture in architectures:
            (folder / f"TensileLibrary_lazy_{architecture}.dat").touch()


def _make_module(template: str, kind: str, name: str, architectures: Sequence[str], reverse: bool) -> bytes:
    family = {"cuda": "CUDA", "rocm": "ROCm"}[kind]
    build = f"{family} {name} {'backwards' if reverse else 'forwards'} {','.join(architectures)}"
    content = (compiling.stand_ins() / template).read_bytes()
    return content.replace(_PLACEHOLDER, build.encode().ljust(len(_PLACEHOLDER), b"\0"))
