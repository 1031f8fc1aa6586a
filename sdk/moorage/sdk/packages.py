"""The source code of the installed engine, from which backend modules are built.

It is fetched once, by the user's own installer and so from the user's own package index. What arrives is
trusted only if it has the hash that is recorded here.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import ssl
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

from filelock import FileLock
from platformdirs import user_cache_path

from moorage.sdk import MoorageError, Progress, Report
from moorage.sdk.backends import ENGINE_PACKAGE, engine_version

SHA256 = {"0.3.38": "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"}
"""The hash of the source archive of each engine version that Moorage supports."""


_VENDORED = Path("vendor", "llama.cpp")
_INSTALLER_SECONDS = 900


def engine_cache() -> Path:
    """Where sources and build folders are kept. Deleting it loses nothing but time."""
    return user_cache_path("moorage") / "engine"


def engine_source(cache: Path | None = None, report: Report = lambda _: None) -> Path:
    """The llama.cpp tree that the installed engine was built from. Blocks while it is fetched."""
    version = engine_version()
    folder = (cache or engine_cache()) / f"source-{version}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(prefix=".fetch-", dir=folder.parent) as scratch:
                archive = _fetch(version, folder, Path(scratch), report)
                report(Progress(status="unpacking the engine's source"))
                _unpack(archive, Path(scratch, "unpacked")).rename(folder)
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


def pip_command() -> list[str]:
    """Empty if there is no pip."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    return [pip] if (pip := shutil.which("pip")) else []


def find_uv() -> str | None:
    """`uv run` names itself in `UV`, and need not be on the path."""
    return os.environ.get("UV") or shutil.which("uv")


def engine_installer() -> str:
    """The one that brought the engine, such as "uv" or "pip". Its settings name the user's index."""
    return (metadata.distribution(ENGINE_PACKAGE).read_text("INSTALLER") or "").strip()


def _fetch(version: str, folder: Path, scratch: Path, report: Report) -> Path:
    wanted = f"{ENGINE_PACKAGE} {version}"
    by_hand = f"Or unpack its .tar.gz from any package index, and move the top folder to {folder}."
    if version not in SHA256:
        raise MoorageError(
            f"The hash of the source of {wanted} is not known.",
            f"Install version {' or '.join(SHA256)}. {by_hand}",
        )
    report(Progress(status=f"finding the source of {wanted}"))
    ways = {"pip": _fetch_with_pip, "uv": _fetch_with_uv}
    failures = []
    for name in sorted(ways, key=lambda name: name != engine_installer()):
        try:
            archive = ways[name](version, scratch, report)
            _check_hash(archive, SHA256[version])
        except (MoorageError, OSError, subprocess.TimeoutExpired) as error:
            failures.append(f"{name}: {str(error).rstrip('.')}")
        else:
            return archive
    raise MoorageError(
        f"The source of {wanted} could not be fetched ({'; '.join(failures)}).",
        f"Check the network, and the package index that pip or uv is set to use. {by_hand}",
    )


def _fetch_with_uv(version: str, scratch: Path, report: Report) -> Path:
    """uv has no download command. Its lock file says where the archive is, but not the index's password."""
    uv = find_uv()
    if uv is None:
        raise MoorageError("it is not installed")
    command = [uv, "pip", "compile", "-", "--quiet", "--no-deps", "--format", "pylock.toml"]
    lock = _run([*command, "--python", sys.executable], f"{ENGINE_PACKAGE}=={version}")
    try:
        sdist = tomllib.loads(lock)["packages"][0]["sdist"]
        url = sdist.get("url") or Path(sdist["path"]).resolve().as_uri()
    except (tomllib.TOMLDecodeError, LookupError) as error:
        raise MoorageError("the index lists no source archive") from error
    return _download(url, scratch / "source.tar.gz", report)


def _fetch_with_pip(version: str, scratch: Path, report: Report) -> Path:
    if not (pip := pip_command()):
        raise MoorageError("it is not installed")
    # pip runs an archive's build script to read its metadata. Given the hash, it checks that first.
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"{ENGINE_PACKAGE}=={version} --hash=sha256:{SHA256[version]}\n")
    report(Progress(status="downloading the engine's source with pip"))
    options = ["--quiet", "--no-input", "--no-deps", "--no-binary", ENGINE_PACKAGE]
    _run([*pip, "download", *options, "--requirement", str(requirements), "--dest", str(scratch / "pip")])
    archive = next((scratch / "pip").glob("*.tar.gz"), None)
    if archive is None:
        raise MoorageError("it saved no source archive")
    return archive


def _run(command: list[str], stdin: str = "") -> str:
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, errors="replace", timeout=_INSTALLER_SECONDS
    )
    if done.returncode:
        last_words = " ".join(done.stderr.split())[-300:]
        raise MoorageError(last_words or f"it ended with status {done.returncode}")
    return done.stdout


def _download(url: str, target: Path, report: Report) -> Path:
    context = ssl.create_default_context() if urlsplit(url).scheme == "https" else None
    with urlopen(url, timeout=60, context=context) as response, target.open("wb") as file:
        total = int(response.headers.get("Content-Length") or 0)
        while chunk := response.read(2**20):
            file.write(chunk)
            report(Progress(status="downloading the engine's source", completed=file.tell(), total=total))
    return target


def _check_hash(archive: Path, expected: str) -> None:
    with archive.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != expected:
        raise MoorageError(f"the archive's SHA-256 is {found}, not {expected}")


def _unpack(archive: Path, folder: Path) -> Path:
    with tarfile.open(archive) as tar:
        # Python has the filter from 3.11.4 on; before that, the hash alone vouches for the paths.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    (top,) = folder.iterdir()
    return top
