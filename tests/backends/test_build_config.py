"""Checking a toolchain. The compilers here are scripts that only say what they are."""

import pytest

from moorage.plugins.llama.backends.install.build_config import make_build_config
from moorage.sdk import MoorageError

NVCC = """case $1 in
--version) echo 'Cuda compilation tools, release 13.0, V13.0.88' ;;
*) printf 'compute_75\\ncompute_86\\ncompute_120\\n' ;;
esac"""


def toolkit(folder, program, script, *headers):
    (folder / "bin").mkdir()
    (folder / "bin" / program).write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin" / program).chmod(0o755)
    for header in headers:
        (folder / header).parent.mkdir(parents=True, exist_ok=True)
        (folder / header).touch()
    return folder


@pytest.fixture
def cuda(tmp_path):
    headers = [f"targets/x86_64-linux/include/{name}.h" for name in ("cuda_runtime", "cublas_v2", "nvml")]
    return toolkit(tmp_path, "nvcc", NVCC, *headers)


@pytest.mark.parametrize(("kind", "tool"), [("cuda", "nvcc"), ("rocm", "hipconfig"), ("vulkan", "glslc")])
def test_everything_that_is_missing_is_named_at_once(kind, tool, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(MoorageError) as caught:
        make_build_config(kind, (), tmp_path)
    assert all(f"{name} (" in caught.value.cause for name in ("cmake", "c++", "make", tool))


def test_cuda_is_built_as_machine_code_from_one_toolkit(cuda):
    config = make_build_config("cuda", ("12.0", "8.6"), cuda)
    assert config.toolkit == "CUDA 13.0"
    assert config.definitions["CMAKE_CUDA_ARCHITECTURES"] == "120-real;86-real"
    assert config.definitions["CUDAToolkit_ROOT"] == str(cuda)


def test_a_module_looks_for_the_toolkits_libraries_but_not_its_stub_of_the_driver(cuda):
    libraries = cuda / "targets/x86_64-linux/lib"
    (libraries / "stubs").mkdir(parents=True)
    (cuda / "lib64").symlink_to(libraries)
    assert make_build_config("cuda", ("8.6",), cuda).libraries == (libraries,)


def test_a_toolkit_is_found_by_its_customary_variable(cuda, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(cuda))
    assert make_build_config("cuda", ("8.6",), None).definitions["CMAKE_CUDA_COMPILER"] == str(
        cuda / "bin/nvcc"
    )


def test_a_missing_header_is_named_with_its_package(cuda):
    next(cuda.rglob("nvml.h")).unlink()
    with pytest.raises(MoorageError, match=r"nvml\.h \(conda-forge's cuda-nvml-dev\)"):
        make_build_config("cuda", ("8.6",), cuda)


def test_a_card_that_the_toolkit_has_dropped_is_refused_before_compiling(cuda):
    with pytest.raises(MoorageError, match=r"CUDA 13\.0 .* capability 6\.1; it knows 7\.5, 8\.6, 12\.0"):
        make_build_config("cuda", ("6.1", "8.6"), cuda)


def rocm(folder, version):
    script = f"case $1 in --version) echo {version} ;; *) echo {folder}/llvm/bin ;; esac"
    return toolkit(folder, "hipconfig", script, "include/hipblas/hipblas.h", "include/rocblas/rocblas.h")


def test_rocm_is_built_with_its_own_clang_for_the_targets_given(tmp_path):
    config = make_build_config("rocm", ("gfx1030", "gfx1100"), rocm(tmp_path, "6.10.4-abc"))
    assert config.definitions["GPU_TARGETS"] == "gfx1030;gfx1100"
    assert config.definitions["CMAKE_HIP_COMPILER"] == str(tmp_path / "llvm/bin/clang")


def test_a_rocm_that_is_too_old_is_refused(tmp_path):
    with pytest.raises(MoorageError, match=r"HIP 6\.3 or later .* is 5\.2"):
        make_build_config("rocm", ("gfx1030",), rocm(tmp_path, "5.2.21153"))
