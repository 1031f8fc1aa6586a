"""Makes a backend out of one of the engine's prebuilt GPU wheels.

Only the wheel's backend library is taken, with what that needs. It then binds to the ggml of the installed
engine, so the CPU's code stays the user's own, and the engine loads even if a GPU library is missing.
"""

import os
import re
import shutil
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from moorage.plugins.llama.backends.wheels import Wheel
from moorage.plugins.llama.bindings.linking import load_order, needs, rename_need
from moorage.sdk import MIB, MoorageError, Progress, Report
from moorage.sdk.backends import ENGINE_PACKAGE, BuildRecord, engine_version, module_name
from moorage.sdk.config import StoreSettings
from moorage.sdk.download import SourceError
from moorage.sdk.packages import download_packages, find_wheel

_LIBRARY = re.compile(r"[\w+-][\w.+-]*\.(?:dll|so(?:\.\d+)*)")
_ENGINES_OWN = re.compile(r"((?:lib)?ggml(?:-base|-cpu)?)(-[0-9a-f]{8})?(\.dll|\.so(?:\.\d+)?)[.\d]*")
"""With the hash that auditwheel adds to a library that it has copied in."""


class Prebuilt(NamedTuple):
    """The downloads that one backend is made of."""

    wheel: Wheel
    archive: Path
    runtime: Sequence[Path]

    def export(self, folder: Path) -> None:
        """Put the module, its libraries and its record in `folder`."""
        try:
            with ExitStack() as opened:
                engine, *runtime = (
                    opened.enter_context(zipfile.ZipFile(path)) for path in (self.archive, *self.runtime)
                )
                for archive in runtime:  # all of them, as cuBLAS opens some only when it needs them
                    for name in _libraries(archive):
                        _extract(archive, name, folder)
                preload = self._export_module(engine, folder)
        except (zipfile.BadZipFile, ValueError) as error:
            raise MoorageError(
                f"The {self.wheel.flavour} wheel cannot be used: {error}.",
                f"Run `moorage backend build {self.wheel.kind}` instead.",
            ) from error
        BuildRecord(
            kind=self.wheel.kind,
            engine_version=engine_version(),
            architectures=self.wheel.architectures,
            toolkit=self.wheel.toolkit,
            built=datetime.now(UTC).isoformat(timespec="seconds"),
            files={file.name: file.stat().st_size for file in sorted(folder.iterdir())},
            flavour=self.wheel.flavour,
            preload=tuple(path.name if path.parent == folder else str(path) for path in preload),
        ).write(folder)

    def discard(self) -> None:
        for path in (self.archive, *self.runtime):
            path.unlink(missing_ok=True)

    def _export_module(self, archive: zipfile.ZipFile, folder: Path) -> list[Path]:
        held, name = _libraries(archive), module_name(self.wheel.kind)
        if name not in held:
            raise ValueError(f"it has no {name}")
        module = _extract(archive, name, folder)
        for need in needs(module):
            if (own := _ENGINES_OWN.fullmatch(need)) and own[2]:
                rename_need(module, need, own[1] + own[3])

        def find(need: str) -> Path | None:
            if _ENGINES_OWN.fullmatch(need):
                return None
            if need in held:
                return _extract(archive, need, folder)
            homes = (folder, *([rocm_libraries()] if self.wheel.kind == "rocm" else []))
            return next((home / need for home in homes if (home / need).is_file()), None)

        return load_order(module, find)


def rocm_libraries() -> Path:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")


async def fetch(wheels: Sequence[Wheel], index: str, settings: StoreSettings, report: Report) -> Prebuilt:
    """Download the first of `wheels` that the index has for the installed engine, and its runtime."""
    shown = re.sub(r"//[^/]*@", "//", index).rstrip("/")  # without a password
    for wheel in wheels:
        report(Progress(status=f"looking for the {wheel.flavour} wheel at {shown}"))
        page = f"{index.rstrip('/')}/{wheel.flavour}/{ENGINE_PACKAGE}/"
        try:
            link = await find_wheel(page, engine_version(), settings)
        except SourceError as error:
            remedy = "Check the network and any proxy, or name a mirror with --index. Nothing was changed."
            raise SourceError(error.cause, remedy) from error
        if link:
            runtime = await download_packages(wheel.runtime, settings, report) if wheel.runtime else []
            archive = await link.download(settings, report)
            report(Progress(status="unpacking and validating"))
            return Prebuilt(wheel, archive, runtime)
    pages = ", ".join(f"{wheel.flavour}/{ENGINE_PACKAGE}/" for wheel in wheels)
    raise MoorageError(
        f"{shown} has no wheel of {ENGINE_PACKAGE} {engine_version()} for this platform, under {pages}.",
        f"Run `moorage backend build {wheels[0].kind}` instead. Nothing was changed.",
    )


def _libraries(archive: zipfile.ZipFile) -> dict[str, str]:
    """The members that are shared libraries, by file name."""
    members = {PurePosixPath(member).name: member for member in archive.namelist()}
    return {name: member for name, member in members.items() if _LIBRARY.fullmatch(name)}


def _extract(archive: zipfile.ZipFile, name: str, folder: Path) -> Path:
    with archive.open(_libraries(archive)[name]) as source, (folder / name).open("wb") as target:
        shutil.copyfileobj(source, target, MIB)
    return folder / name
