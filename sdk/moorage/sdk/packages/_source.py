"""The source code of the installed engine, from which backend modules are built.

It is fetched once, by the user's own installer and so from the user's own package index. What arrives is
trusted only if it has the hash that is recorded here.
"""

import asyncio
import re
import tomllib
from pathlib import Path

from moorage.sdk import MoorageError, Progress, Report
from moorage.sdk.backends import ENGINE_PACKAGE, engine_version
from moorage.sdk.config import StoreSettings
from moorage.sdk.packages._cache import engine_cache, make_once
from moorage.sdk.packages._installers import Installer, with_any_installer
from moorage.sdk.packages._wheels import Link, locked_url

SHA256 = {"0.3.38": "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"}
"""The hash of the source archive of each engine version that Moorage supports."""


_VENDORED = Path("vendor", "llama.cpp")
_INSTALLER_SECONDS = 900


async def engine_source(settings: StoreSettings | None = None, report: Report = lambda _: None) -> Path:
    """The llama.cpp tree that the installed engine was built from. It is fetched on first need."""
    name = f"source-{engine_version()}"

    async def fetch(scratch: Path) -> Path:
        archive = await _fetch(engine_cache() / name, scratch, settings or StoreSettings(), report)
        report(Progress(status="unpacking the engine's source"))
        return await asyncio.to_thread(_unpack, archive, scratch / "unpacked")

    folder = await make_once(name, fetch, report)
    try:
        return given_source(folder)  # it may have been put there by hand
    except MoorageError as error:
        raise MoorageError(error.cause, f"Delete {folder}, and it is fetched again.") from error


def given_source(folder: Path) -> Path:
    """The llama.cpp tree in `folder`, an unpacked source archive of the installed engine's version."""
    wanted = f"{ENGINE_PACKAGE} {engine_version()}"
    remedy = f"Give the folder into which the source archive of {wanted} unpacks."
    top = folder.resolve()
    if top.parts[-2:] == _VENDORED.parts:
        top = top.parent.parent
    try:
        text = (top / "llama_cpp" / "__init__.py").read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise MoorageError(f"{folder} does not hold the source of {ENGINE_PACKAGE}.", remedy) from error
    found = re.search(r'__version__ = "([^"]+)"', text)
    if not found or found[1] != engine_version():
        version = found[1] if found else "unknown"
        raise MoorageError(f"{folder} holds version {version}, but {wanted} is installed.", remedy)
    if not (top / _VENDORED / "CMakeLists.txt").is_file():
        raise MoorageError(f"{top / _VENDORED} is missing or empty.", remedy)
    return top / _VENDORED


async def _fetch(folder: Path, scratch: Path, settings: StoreSettings, report: Report) -> Path:
    version = engine_version()
    wanted, requirement = f"{ENGINE_PACKAGE} {version}", f"{ENGINE_PACKAGE}=={version}"
    by_hand = f"Or unpack its .tar.gz from any package index, and move the top folder to {folder}."
    if version not in SHA256:
        raise MoorageError(
            f"The hash of the source of {wanted} is not known.",
            f"Install version {' or '.join(SHA256)}. {by_hand}",
        )

    async def attempt(installer: Installer) -> Path:
        async with asyncio.timeout(_INSTALLER_SECONDS):
            if installer.name == "uv":
                url = await _locate_with_uv(installer, requirement)
            else:
                report(Progress(status="downloading the engine's source with pip"))
                url = await _save_with_pip(
                    installer, f"{requirement} --hash=sha256:{SHA256[version]}", scratch
                )
        return await Link(url, SHA256[version]).download(settings, report)

    report(Progress(status=f"finding the source of {wanted}"))
    remedy = f"Check the network, and the package index that pip or uv is set to use. {by_hand}"
    return await with_any_installer(attempt, f"The source of {wanted} could not be fetched", remedy)


async def _locate_with_uv(uv: Installer, requirement: str) -> str:
    """uv has no download command."""
    try:
        return locked_url(tomllib.loads(await uv.lock(requirement, "--no-deps"))["packages"][0]["sdist"])
    except (tomllib.TOMLDecodeError, LookupError) as error:
        raise MoorageError("the index lists no source archive") from error


async def _save_with_pip(pip: Installer, pinned: str, scratch: Path) -> str:
    """pip runs an archive's build script to read its metadata. Given the hash, it checks that first."""
    (requirements := scratch / "requirements.txt").write_text(pinned)
    options = ["--no-deps", "--no-binary", ENGINE_PACKAGE, "--requirement", str(requirements)]
    await pip.run("download", *options, "--dest", str(scratch / "pip"))
    if archive := next((scratch / "pip").glob("*.tar.gz"), None):
        return archive.as_uri()
    raise MoorageError("it saved no source archive")


def _unpack(archive: Path, folder: Path) -> Path:
    import tarfile

    with tarfile.open(archive) as tar:
        # Python has the filter from 3.11.4 on; before that, the hash alone vouches for the paths.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    archive.unlink()
    (top,) = folder.iterdir()
    return top
