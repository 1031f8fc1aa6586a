"""Makes the kit. Run with `python -m benchmarks.kit FOLDER`."""

import argparse
import asyncio
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from packaging import tags

from moorage.plugins.llama.backends.install.display import shown
from moorage.sdk import MIB, MoorageError
from moorage.sdk.backends import ENGINE_PACKAGE
from moorage.sdk.config import StoreSettings
from moorage.sdk.packages import Link, engine_source
from moorage.sdk.packages._wheels import links_in_lock

CHECKOUT = Path(__file__).parents[2]

_TOOLS = ("pip", "pytest", "scikit-build-core", "nvidia-nvml-dev==13.0.*")
_LEFT_OUT = (ENGINE_PACKAGE, "hf-xet", "llvmlite")
"""The first is compiled there, the second only downloads, and the third is large and for the CPU."""
_GLIBC = 31

_ENGINE_FILES = (
    *("CMakeLists.txt", "LICENSE.md", "README.md", "pyproject.toml", "llama_cpp/*.py", "llama_cpp/py.typed"),
    *(f"vendor/llama.cpp/{name}" for name in ("CMakeLists.txt", "LICENSE")),
    *(f"vendor/llama.cpp/ui/apps/chat/{name}" for name in ("CMakeLists.txt", "*.cmake", "*.in")),
    *(
        f"vendor/llama.cpp/{folder}/*"
        for folder in ("cmake", "common", "ggml", "include", "licenses", "scripts", "src", "tools", "vendor")
    ),
)
_OTHER_BACKEND = re.compile(r"/ggml/src/ggml-(?!cpu/|cuda/)[^/]+/")
_MEDIA = (".jpeg", ".jpg", ".mp3", ".mp4", ".png", ".pyc", ".wav")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kit", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, to carry to the other machine")
    parser.add_argument("--python", default="3.12", help="that machine's version (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"), help="its processor")
    arguments = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", arguments.python):
        parser.error(f"--python {arguments.python} is no version; write it like 3.12")
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists; name a new folder")
    return arguments


def find_wheels(python: str, machine: str) -> list[Link]:
    """What Moorage, the engine's build and the `gpu` tests need there, from this machine's package index."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    target = ("--python-version", python, "--python-platform", f"{machine}-manylinux_2_{_GLIBC}")
    wanted = "\n".join([*project["dependencies"], *_TOOLS])
    options = ["--format", "pylock.toml", *(f"--no-emit-package={name}" for name in _LEFT_OUT)]
    lock = _uv("pip", "compile", "-", *options, *target, stdin=wanted)
    version = tuple(map(int, python.split(".")))
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in range(_GLIBC, 4, -1)]
    platforms += [f"manylinux{year}_{machine}" for year in (2014, 2010, 1)]
    supported = [
        *tags.cpython_tags(version, platforms=platforms),
        *tags.compatible_tags(version, platforms=platforms),
    ]
    return links_in_lock(lock, supported)


def engine_files(top: Path) -> Iterator[Path]:
    """Those of the engine's source that build it, its CUDA backend and llama-server."""
    for path in sorted(top.rglob("*")):
        name = path.relative_to(top).as_posix()
        wanted = any(fnmatch(name, pattern) for pattern in _ENGINE_FILES)
        if wanted and path.is_file() and not _OTHER_BACKEND.search(name) and path.suffix not in _MEDIA:
            yield path


async def make(folder: Path, python: str, machine: str) -> None:
    wheels = folder / "wheels"
    _uv("build", "--wheel", "--no-create-gitignore", "--out-dir", str(wheels), str(CHECKOUT))
    for link in find_wheels(python, machine):
        shutil.copyfile(await shown(partial(link.download, StoreSettings())), wheels / link.name)
    top = (await engine_source()).parents[1]
    with tarfile.open(folder / "engine.tar.xz", "w:xz") as archive:
        for path in engine_files(top):
            archive.add(path, path.relative_to(top.parent))
    for part in ("benchmarks", "tests/devices"):
        shutil.copytree(CHECKOUT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "benchmarks/kit/run.py").replace(folder / "run.py")
    (folder / ".python-version").write_text(f"{python}\n")


def _uv(*arguments: str, stdin: str = "") -> str:
    command = [sys.executable, "-m", "uv", "--quiet", *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MoorageError(f"uv failed: {done.stderr.strip()}", "Check the network and --python.")
    return done.stdout


def main() -> None:
    arguments = parse_arguments()
    folder: Path = arguments.folder.resolve()
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    asyncio.run(make(draft, arguments.python, arguments.machine))
    draft.rename(folder)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"Wrote {folder}, {size / MIB:.1f} MiB. On the other machine: python{arguments.python} run.py")


if __name__ == "__main__":
    try:
        main()
    except (MoorageError, OSError) as error:
        sys.exit(str(error))
