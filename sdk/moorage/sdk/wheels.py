"""The commands that replace the installed engine with another build of the same version."""

import shlex
import shutil
import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

_ENGINE = "llama-cpp-python"
_PREBUILT = "https://abetlen.github.io/llama-cpp-python/whl"  # the engine's own site


def wheel_command(flavour: str) -> str:
    """Installs one of the engine's prebuilt wheels, such as `cu124`."""
    return _install(f"--only-binary :all: --index-url {_PREBUILT}/{flavour}")


def compile_command() -> str:
    """Compiles the engine for this machine."""
    return _install(f"--no-cache-dir --no-binary {_ENGINE}")


def _install(options: str) -> str:
    python = shlex.quote(sys.executable)
    has_only_pip = find_spec("pip") and not shutil.which("uv")
    installer = f"{python} -m pip install" if has_only_pip else f"uv pip install --python {python}"
    return f"{installer} --force-reinstall --no-deps {options} {_requirement()}"


def _requirement() -> str:
    try:
        return f"{_ENGINE}=={version(_ENGINE)}"
    except PackageNotFoundError:
        return _ENGINE
