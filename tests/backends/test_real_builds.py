"""Modules compiled with real toolkits. A first run takes minutes for Vulkan, and up to an hour for CUDA.

Those that compile skip unless a variable asks for them: see CONTRIBUTING.md.
"""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import uv

from moorage.plugins.llama.backends.install.prebuilt import Prebuilt
from moorage.plugins.llama.backends.wheels import WHEELS
from moorage.sdk.backends import BuildRecord, engine_version
from moorage.sdk.config import StoreSettings
from moorage.sdk.packages._wheels import resolve
from moorage.sdk.testing import LiveServer, run_cli
from moorage.sdk.testing.rig import Card
from tests.backends.index import Index, make_wheel
from tests.backends.lavapipe import lavapipe_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(4 * 3600)]


def given(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"set {variable}"))


def build(*args, **options):
    done = run_cli("backend", "build", *args, seconds=4 * 3600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_first_command_compiles_an_engine_that_works_and_no_more(tmp_path):
    """No cache and no ready wheel may stand in for the source archive."""
    given("BUILD_ENGINE")
    options = ["--no-dev", "--no-cache", "--no-binary-package", "llama-cpp-python"]
    subprocess.run(
        [uv.find_uv_bin(), "run", *options, "moorage", "backend", "list"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"UV_PROJECT_ENVIRONMENT": str(tmp_path / "venv"), "MOORAGE_HOME": str(tmp_path)},
        check=True,
    )
    libraries = {path.stem for path in tmp_path.glob("venv/lib/*/site-packages/llama_cpp/lib/*.so")}
    assert libraries == {"libggml", "libggml-base", "libggml-cpu", "libllama", "libmtmd"}


def test_an_engine_with_the_old_cpp_abi_tells_all_that_the_usual_one_does(tmp_path, rerank_model):
    libraries = given("OLD_ABI_ENGINE")
    assert b"__cxx1112basic_string" not in (libraries / "libllama.so").read_bytes()

    def observed(**variables):
        command = [sys.executable, "-m", "tests.engine.observing", tmp_path, rerank_model]
        root = Path(__file__).parents[2]
        return json.loads(subprocess.check_output(command, env=os.environ | variables, cwd=root))

    usual, old = observed(), observed(LLAMA_CPP_LIB_PATH=str(libraries), MTMD_CPP_LIB=str(libraries))
    assert old.pop("score") == pytest.approx(usual.pop("score"), abs=0.02)
    assert old == usual
    assert not old["plan"]["estimated"] and old["positions"][0] == [7, 8, 9, -1]


def check_on_lavapipe(command, home, model, env):
    env = env | lavapipe_environment() | {"GGML_VK_VISIBLE_DEVICES": "0"}  # the engine hides software devices
    config = f"""
        [backends]
        probe_timeout = "5m"
        [defaults]
        context = 256
        threads = 1
        [models.named]
        source = "{model}"
        devices = ["vulkan:0"]
        placement = "gpu"
        [models.unnamed]
        source = "{model}"
    """
    done = run_cli("backend", *command, home=home, config=config, env=env, seconds=3600)
    assert "right answer on vulkan:0" in done.stdout, done.stderr
    with LiveServer(config, home, env) as server:
        request = {"prompt": "One, two, three,", "raw": True, "stream": False}
        request["options"] = {"temperature": 0, "num_predict": 3}
        named = server.http.post("/api/generate", json=request | {"model": "named"}, timeout=600)
        unnamed = server.http.post("/api/generate", json=request | {"model": "unnamed"})
    assert [reply.headers["X-Moorage-Placement"] for reply in (named, unnamed)] == ["31/31", "0/31"]
    assert named.json()["response"] == unnamed.json()["response"] == " four, five"
    tested = run_cli("selftest", home=home, config=config, env=env, seconds=3600)
    print(tested.stdout)
    assert (tested.returncode, len(re.findall(r"^ok +vulkan:0", tested.stdout, re.MULTILINE))) == (0, 3)


def test_vulkan_on_lavapipe_validates_and_serves_only_where_it_is_named(tmp_path, chat_model):
    given("VULKAN_SDK")
    check_on_lavapipe(["build", "vulkan"], tmp_path, chat_model, {})


def test_a_real_vulkan_wheel_installs_with_no_compiler_and_serves(tmp_path, chat_model):
    wheel = given("VULKAN_WHEEL")
    with Index() as index:
        index.publish("vulkan/llama-cpp-python", wheel.name, wheel.read_bytes())
        command = ["install", "vulkan", "--index", index.url]
        check_on_lavapipe(command, tmp_path, chat_model, {"PATH": str(tmp_path / "nothing")})
        index.shutdown()


_NEW_THREADS = """
import os, sys
from tests.engine.loading import decode, load
before = os.listdir("/proc/self/task")
loaded = load(sys.argv[1], threads=3)
decode(loaded.session, [1, 2])
print(len(os.listdir("/proc/self/task")) - len(before))
"""


def test_an_engine_without_openmp_keeps_its_threads_between_steps(tmp_path, chat_model):
    """That wheel's engine is one. With no Vulkan driver, the only new threads are the pool's."""
    with zipfile.ZipFile(given("VULKAN_WHEEL")) as wheel:
        wheel.extractall(tmp_path)
    libraries = tmp_path / "llama_cpp/lib"
    assert b"libgomp" not in (libraries / "libggml-cpu.so").read_bytes()
    no_driver = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), os.devnull)
    environment = os.environ | lavapipe_environment() | no_driver | {"LLAMA_CPP_LIB_PATH": str(libraries)}
    command = [sys.executable, "-c", _NEW_THREADS, chat_model]
    assert int(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])) == 2


def test_nvidias_real_runtime_wheels_are_installed_beside_a_simulated_module(rig, tmp_path):
    rig.plug(Card(), driver="13.0")
    module = rig.prebuilt_module().replace(b"libcublas.so.99", b"libcublas.so.13")
    wheel = make_wheel("llama-cpp-python", engine_version(), {"llama_cpp/lib/libggml-cuda.so": module})
    with Index() as index:
        index.publish("cu130/llama-cpp-python", *wheel)
        command = ["backend", "install", "--index", index.url]
        done = run_cli(*command, home=tmp_path, config=rig.config, env=rig.environment, seconds=3600)
        index.shutdown()
    assert "right answer on cuda:0" in done.stdout, done.stderr
    assert BuildRecord.read(tmp_path / "backends/cuda").preload == ("libcublasLt.so.13", "libcublas.so.13")
    assert (tmp_path / "backends/cuda/libcudart.so.13").stat().st_size > 500_000


@pytest.fixture(scope="module")
def cuda_module(tmp_path_factory):
    """With no whole CUDA 13 here, it is built from NVIDIA's compiler wheels."""
    given("BUILD_CUDA")
    folder = tmp_path_factory.mktemp("built") / "cuda"
    build("cuda", "--arch", "7.5", "--output", folder, home=tmp_path_factory.mktemp("home"))
    return folder


_OPEN = """
import sys, pathlib
from moorage.plugins.llama import ggml, modules
print(ggml.registry_name(modules.open_module(pathlib.Path(sys.argv[1]))).decode())
print(pathlib.Path("/proc/self/maps").read_text())
"""


@pytest.mark.parametrize("origin", ["built", "prebuilt"])
async def test_a_real_cuda_module_binds_to_nvidias_wheels_beside_it(cuda_module, origin, tmp_path):
    """Only the driver is a stand-in, whose every call fails."""
    module = cuda_module / "libggml-cuda.so"
    if origin == "prebuilt":
        (wheel,) = (wheel for wheel in WHEELS if wheel.flavour == "cu130")
        links = await resolve(wheel.runtime)
        runtime = [await link.download(StoreSettings(), lambda _: None) for link in links]
        archive = tmp_path / "engine.whl"
        archive.write_bytes(make_wheel("engine", "1", {module.name: module.read_bytes()})[1])
        module = tmp_path / "cuda" / module.name
        module.parent.mkdir()
        Prebuilt(wheel, archive, runtime).export(module.parent)
    name, *maps = opened_with_no_driver(module, tmp_path).splitlines()
    paths = {Path(line.split()[-1]) for line in maps if re.search(r"/libcu(dart|blas)", line)}
    assert name == "CUDA"
    assert paths == {module.with_name(f"lib{part}.so.13") for part in ("cudart", "cublas", "cublasLt")}


def opened_with_no_driver(module, folder):
    calls = set(re.findall(r" U (cu[A-Z]\w+)", subprocess.check_output(["nm", "-D", module], text=True)))
    source = "".join(f"int {call}(void) {{ return 34; }}" for call in calls)
    subprocess.run(["cc", "-shared", "-o", folder / "libcuda.so.1", "-xc", "-"], input=source, text=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    return subprocess.check_output([sys.executable, "-c", _OPEN, module], env=environment, text=True)


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="is about a machine with no NVIDIA driver")
def test_a_real_cuda_module_is_not_offered_without_a_driver(cuda_module, tmp_path):
    folder, home = cuda_module, tmp_path
    refused = run_cli("backend", "add", folder, home=home)
    assert refused.returncode == 1
    assert "libcuda.so.1" in refused.stderr

    config = f'[backends]\npaths = ["{folder.parent}"]'
    report = json.loads(run_cli("doctor", "--json", home=home, config=config).stdout)
    [problem] = next(backend for backend in report["backends"] if backend["name"] == "cuda")["problems"]
    assert problem["code"] == "dependency_missing"
    assert "libcuda.so.1" in problem["message"]
    assert [device["id"] for device in report["devices"] if device["usable"]] == ["cpu"]
