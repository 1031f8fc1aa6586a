"""Build tools from wheels. The package index is on loopback, and its compiler only says what it is."""

import os
import zipfile
from importlib import metadata

import pytest
import uv

from moorage.plugins.llama.backends.install.build_config import make_build_config
from moorage.plugins.llama.backends.install.toolkits import cuda_requirement, find_tools
from moorage.sdk import MoorageError
from moorage.sdk.config import StoreSettings
from moorage.sdk.packages._wheels import resolve
from tests.backends.index import Index, make_wheel
from tests.backends.test_build_config import NVCC, toolkit

LIBRARIES = ["libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13"]


def program(path):
    member = zipfile.ZipInfo(path)
    member.external_attr = 0o100755 << 16
    return member


@pytest.fixture
def half_a_toolkit(tmp_path, monkeypatch):
    """An nvcc with the runtime, and neither cuBLAS nor NVML."""
    (tmp_path / "cuda").mkdir()
    folder = toolkit(tmp_path / "cuda", "nvcc", NVCC, "include/cuda_runtime.h", "lib/libcudart.so")
    monkeypatch.setenv("CUDA_HOME", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


@pytest.mark.parametrize(
    ("architectures", "driver", "versions"),
    [
        (["8.6"], "13.0", ">=13,<13.1"),
        (["7.5", "12.0"], "13.2", ">=13,<13.3"),
        (["8.6"], "", ">=13,<13.1"),
        (["8.6"], "12.9", None),
        (["6.1", "8.6"], "13.0", None),
    ],
)
def test_the_compiler_is_no_newer_than_the_driver_and_knows_every_card(architectures, driver, versions):
    requirement = cuda_requirement(architectures, driver)
    assert (requirement and requirement.partition("]")[2]) == versions


@pytest.mark.parametrize(
    ("installer", "login"),
    [("uv", None), ("uv", "ann:secret"), pytest.param("pip", "ann:secret", marks=pytest.mark.slow)],
)
async def test_missing_tools_are_fetched_once(half_a_toolkit, monkeypatch, installer, login):
    """An installer gives links without the password of its index."""
    monkeypatch.setattr(metadata.PathDistribution, "read_text", lambda *_: installer)
    files = {f"nvidia/cu13/include/{name}.h": "" for name in ("cuda_runtime", "cublas_v2", "nvml")}
    files |= {f"nvidia/cu13/lib/{name}": "" for name in LIBRARIES}
    wheels = {
        "cuda-toolkit": files | {program("nvidia/cu13/bin/nvcc"): f"#!/bin/sh\n{NVCC}"},
        "cmake": {program("cmake/data/bin/cmake"): ""},
        "ninja": {program("ninja-13.0.data/scripts/ninja"): ""},
    }
    with Index() as index:
        for name, content in wheels.items():
            index.publish(f"simple/{name}", *make_wheel(name, "13.0", content))
        index.login = login
        url = f"{index.url}/simple".replace("//", f"//{login}@" if login else "//")
        settings = {"UV": uv.find_uv_bin(), "UV_NO_CONFIG": "1", "UV_DEFAULT_INDEX": url}
        settings |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": url}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        config = await find_tools("cuda", ["8.6"], None, "13.0", StoreSettings())
        index.shutdown()
    tools = (config.cmake, config.ninja, config.definitions["CMAKE_CUDA_COMPILER"])
    assert all("/cache/moorage/engine/tools-" in tool for tool in tools)
    assert [library.name for library in config.bundled] == LIBRARIES
    assert await find_tools("cuda", ["8.6"], None, "13.0", StoreSettings()) == config


async def test_where_no_compiler_wheel_suits_the_driver_the_prebuilt_backend_is_offered(half_a_toolkit):
    with pytest.raises(MoorageError, match=r"nvml\.h.*`moorage backend install cuda` needs no tools"):
        await find_tools("cuda", ["8.6"], None, "12.4", StoreSettings())


def test_what_a_toolkit_lacks_is_taken_from_wheels_in_the_environment(half_a_toolkit, tmp_path, monkeypatch):
    wheels = tmp_path / "site/nvidia/cu13"
    for name in ("include/cublas_v2.h", "include/nvml.h", *(f"lib/{name}" for name in LIBRARIES)):
        (wheels / name).parent.mkdir(parents=True, exist_ok=True)
        (wheels / name).touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    config = make_build_config("cuda", ["8.6"], None)
    assert config.bundled == (wheels / "lib/libcublas.so.13", wheels / "lib/libcublasLt.so.13")
    assert f"-isystem {wheels}/include" in config.definitions["CMAKE_CUDA_FLAGS"]
    assert config.definitions["CUDA_cuda_driver_LIBRARY"].endswith("stubs/libcuda.so")


async def test_when_the_users_index_fails_no_other_is_asked(monkeypatch):
    with Index() as own, Index() as other:
        other.publish("simple/cmake", *make_wheel("cmake", "4.4", {}))
        monkeypatch.setattr(metadata.PathDistribution, "read_text", lambda *_: "uv")
        settings = {"UV": uv.find_uv_bin(), "UV_NO_CONFIG": "1", "UV_DEFAULT_INDEX": f"{own.url}/simple"}
        for name, value in (settings | {"PIP_INDEX_URL": f"{other.url}/simple"}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(MoorageError, match="uv could not find cmake"):
            await resolve("cmake")
        own.shutdown()
        other.shutdown()
