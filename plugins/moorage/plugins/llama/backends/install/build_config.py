"""What each kind of module needs from the machine, and how CMake is told to build it."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct, structs

from moorage.plugins.llama.backends.install.cuda_parts import link_definitions, wheel_roots
from moorage.sdk import BadRequestError, MoorageError


class BuildConfig(Struct, frozen=True, kw_only=True):
    """A build that the tools on this machine can carry out."""

    kind: str
    target: str
    definitions: dict[str, str]
    architectures: tuple[str, ...] = ()
    toolkit: str = ""
    """Its name and version, for the record."""
    libraries: tuple[Path, ...] = ()
    """The folders in which the module is to look for the toolkit's libraries when it is loaded."""
    bundled: tuple[Path, ...] = ()
    """Libraries from wheels. They go with the module, which then outlives the cache and the environment."""
    cmake: str = "cmake"
    ninja: str | None = None


class MissingToolsError(MoorageError):
    """Its detail `names` lists them."""


class Toolchain:
    """Looks for tools, and collects what is missing so that all of it can be named at once."""

    def __init__(self, toolkit: Path | None) -> None:
        self.toolkit = toolkit
        self.missing: list[str] = []

    def roots(self, *variables: str, usual: Sequence[str] = ()) -> list[Path]:
        """Where a toolkit may be: the folder that the user gave, or else those that are customary."""
        if self.toolkit:
            return [self.toolkit]
        named = [os.environ.get(variable) for variable in (*variables, "CONDA_PREFIX")]
        return [Path(folder) for folder in (*named, *usual) if folder]

    def program(self, name: str, advice: str, folders: Sequence[Path] = ()) -> Path | None:
        """A program from one of `folders`, or else the PATH, unless the user chose the toolkit."""
        found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
        if not found and not (folders and self.toolkit):
            found = shutil.which(name)
        if not found:
            self.missing.append(f"{name} ({advice})")
        return Path(found) if found else None

    def file(self, name: str, advice: str, roots: Sequence[Path], *folders: str) -> None:
        """Require `name` in one of `folders`, which are patterns, under one of `roots`."""
        if not any(any(root.glob(f"{folder}/{name}")) for root in roots for folder in folders):
            self.missing.append(f"{name} ({advice})")


def make_build_config(
    kind: str, architectures: Sequence[str], toolkit: Path | None, programs: Sequence[Path] = ()
) -> BuildConfig:
    """Check the toolchain for `kind`. The error names everything that is missing, and where to get it.

    `programs` are further folders in which to look for CMake and Ninja.
    """
    if toolkit and not toolkit.is_dir():
        raise BadRequestError(f"--toolkit {toolkit} is not a folder.", "Give the folder that holds bin/.")
    tools = Toolchain(toolkit.resolve() if toolkit else None)
    places = os.pathsep.join([*map(str, programs), os.environ.get("PATH", "")])
    cmake, ninja = (shutil.which(name, path=places) for name in ("cmake", "ninja"))
    if not cmake:
        tools.missing.append("cmake (package cmake)")
    if os.name == "posix":
        tools.program(os.environ.get("CXX", "").partition(" ")[0] or "c++", "package g++ or clang")
        if not ninja:
            tools.program("make", "package make, or ninja")
    config = RECIPES[kind](tools, architectures)
    if tools.missing:
        raise MissingToolsError(
            f"The {kind} backend cannot be built without: {'; '.join(tools.missing)}.",
            "Install what is missing, or name the toolkit's folder with --toolkit.",
            names=" ".join(missing.partition(" ")[0] for missing in tools.missing),
        )
    return structs.replace(config, cmake=cmake, ninja=ninja if os.name == "posix" else None)


def parse_architectures(kind: str, texts: Sequence[str]) -> tuple[str, ...]:
    """Spell architectures as devices do. `86`, `sm_86` and `8.6` are one; commas and spaces separate."""
    words = [word for text in texts for word in re.split(r"[\s,;]+", text.lower()) if word]
    if words and kind not in _ARCHITECTURES:
        raise BadRequestError(f"A {kind} backend is not built for an architecture.", "Leave out --arch.")
    parsed = []
    for word in words:
        pattern, spelling, example = _ARCHITECTURES[kind]
        found = re.fullmatch(pattern, word, re.ASCII)
        if found is None:
            raise BadRequestError(f'"{word}" is not a {kind} architecture.', f"Write it like {example}.")
        parsed.append(found.expand(spelling))
    return tuple(sorted(set(parsed)))


def needs_architectures(kind: str) -> bool:
    return kind in _ARCHITECTURES


def _cuda(tools: Toolchain, architectures: Sequence[str]) -> BuildConfig:
    roots = tools.roots("CUDA_HOME", "CUDA_PATH", usual=["/usr/local/cuda", "/opt/cuda"])
    advice = "NVIDIA's CUDA Toolkit, or conda-forge's cuda-nvcc"
    roots += [] if tools.toolkit else wheel_roots()
    nvcc = tools.program("nvcc", advice, [root / "bin" for root in roots])
    numbers = [architecture.replace(".", "") for architecture in architectures]
    definitions = {
        "GGML_CUDA": "ON",
        "GGML_CUDA_NCCL": "OFF",  # or a library that happens to be here becomes a dependency
        # Machine code only: PTX needs a driver as new as the toolkit.
        "CMAKE_CUDA_ARCHITECTURES": ";".join(f"{number}-real" for number in numbers),
    }
    version, bundled = "", list[Path]()
    if nvcc:
        root = nvcc.resolve().parent.parent
        version = _search(r"release (\d+\.\d+)", nvcc, "--version")
        wheels = [other for other in wheel_roots(version.partition(".")[0]) if other.resolve() != root]
        for header, package in _CUDA_HEADERS.items():
            homes = [root, Path("/usr"), *wheels]
            tools.file(header, f"conda-forge's {package}", homes, "include", "targets/*/include")
        _check_cuda_architectures(nvcc, version, architectures)
        if not tools.missing:
            linking, bundled = link_definitions(root, wheels)
            definitions |= linking
        # Both, or CMake pairs this compiler with the libraries of whichever toolkit it finds first.
        definitions |= {"CMAKE_CUDA_COMPILER": str(nvcc), "CUDAToolkit_ROOT": str(root)}
    return BuildConfig(
        kind="cuda",
        target="ggml-cuda",
        definitions=definitions,
        architectures=tuple(architectures),
        toolkit=f"CUDA {version}",
        libraries=_libraries_beside(nvcc),
        bundled=tuple(bundled),
    )


def _check_cuda_architectures(nvcc: Path, version: str, architectures: Sequence[str]) -> None:
    known = parse_architectures("cuda", re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch")))
    if unknown := [architecture for architecture in architectures if architecture not in known]:
        raise MissingToolsError(
            f"CUDA {version} ({nvcc}) cannot build for compute capability {', '.join(unknown)}; "
            f"it knows {', '.join(sorted(known, key=float)) or 'none'}.",
            "CUDA 12.9 covers 5.0 to 12.1. Name another toolkit with --toolkit, or other cards with --arch.",
            names="nvcc",
        )


def _rocm(tools: Toolchain, architectures: Sequence[str]) -> BuildConfig:
    roots = tools.roots("ROCM_PATH", "HIP_PATH", usual=["/opt/rocm"])
    hipconfig = tools.program("hipconfig", "AMD's ROCm 6.3 or later", [root / "bin" for root in roots])
    definitions = {"GGML_HIP": "ON", "GPU_TARGETS": ";".join(architectures)}
    version = ""
    if hipconfig:
        root = hipconfig.resolve().parent.parent
        for library in ("hipblas", "rocblas"):
            tools.file(f"{library}.h", f"package {library}-dev", [root], f"include/{library}")
        version = _search(r"(\d+\.\d+)", hipconfig, "--version")
        if version and tuple(map(int, version.split("."))) < (6, 3):
            tools.missing.append(f"HIP 6.3 or later ({hipconfig} is {version})")
        compiler = Path(_output(hipconfig, "--hipclangpath").strip(), "clang")
        definitions |= {"CMAKE_PREFIX_PATH": str(root), "CMAKE_HIP_COMPILER": str(compiler)}
    return BuildConfig(
        kind="rocm",
        target="ggml-hip",
        definitions=definitions,
        architectures=tuple(architectures),
        toolkit=f"HIP {version}",
        libraries=_libraries_beside(hipconfig),
    )


def _vulkan(tools: Toolchain, architectures: Sequence[str]) -> BuildConfig:
    roots = tools.roots("VULKAN_SDK", usual=["/usr", "/usr/local", "/opt/homebrew"])
    glslc = tools.program("glslc", "package glslc, or conda-forge's shaderc", [r / "bin" for r in roots])
    tools.file(
        "vulkan.hpp", "package libvulkan-dev, or conda-forge's libvulkan-headers", roots, "include/vulkan"
    )
    tools.file("spirv.hpp", "package spirv-headers", roots, "include/spirv/unified1")
    definitions = {"GGML_VULKAN": "ON"}
    version = ""
    if glslc:
        version = _search(r"(\d+\.\d+)", glslc, "--version")
        definitions |= {"CMAKE_PREFIX_PATH": str(glslc.parent.parent), "Vulkan_GLSLC_EXECUTABLE": str(glslc)}
    return BuildConfig(
        kind="vulkan",
        target="ggml-vulkan",
        definitions=definitions,
        toolkit=f"shaderc {version}",
        libraries=_libraries_beside(glslc),
    )


def _rpc(tools: Toolchain, architectures: Sequence[str]) -> BuildConfig:
    # RDMA would carry traffic around the worker's supervisor.
    return BuildConfig(kind="rpc", target="ggml-rpc", definitions={"GGML_RPC": "ON", "GGML_RPC_RDMA": "OFF"})


def _libraries_beside(program: Path | None) -> tuple[Path, ...]:
    """Not every folder that the linker reads: CUDA's `lib/stubs` has a driver that must never be loaded."""
    if program is None:
        return ()
    root = program.resolve().parent.parent
    folders = (path for pattern in ("lib64", "lib", "targets/*/lib") for path in sorted(root.glob(pattern)))
    return () if root == Path("/usr") else tuple(dict.fromkeys(folder.resolve() for folder in folders))


def _search(pattern: str, program: Path, option: str) -> str:
    found = re.search(pattern, _output(program, option))
    return found[1] if found else ""


def _output(program: Path, option: str) -> str:
    try:
        command = [str(program), option]
        return subprocess.check_output(command, text=True, errors="replace", timeout=120)
    except (OSError, subprocess.SubprocessError) as error:
        raise MoorageError(f"`{program} {option}` failed: {error}", "Install the toolkit again.") from error


RECIPES: dict[str, Callable[[Toolchain, Sequence[str]], BuildConfig]] = {
    "cuda": _cuda,
    "rocm": _rocm,
    "vulkan": _vulkan,
    "rpc": _rpc,
}

_ARCHITECTURES = {
    "cuda": (r"(?:sm_|compute_)?([1-9]\d?)\.?(\d)", r"\1.\2", "8.6"),
    "rocm": (r"(gfx[0-9a-f]{3,4})", r"\1", "gfx1100"),
}

_CUDA_HEADERS = {
    "cuda_runtime.h": "cuda-cudart-dev",
    "cublas_v2.h": "libcublas-dev",
    "nvml.h": "cuda-nvml-dev",
}
CUDA_TOOLS = {"nvcc", *_CUDA_HEADERS}
"""What is sought in a CUDA toolkit, by the names that `MissingToolsError` gives."""
