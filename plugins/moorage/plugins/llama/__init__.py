"""The llama.cpp engine, on llama-cpp-python's low-level bindings. It is imported only when opened."""

import re
from collections.abc import Sequence
from importlib import import_module

from moorage.plugins.llama.settings import EngineSettings, LlamaSettings
from moorage.sdk import Backend, BackendError, Command, Config, Device, Engine, Manifest, hookimpl

manifest = Manifest(settings=LlamaSettings, model_settings=EngineSettings)


@hookimpl
def moorage_load_backend(config: Config, backend: Backend) -> Engine | None:
    if backend.engine != "llama":
        return None
    try:
        import_module(f"{__name__}.bindings.native")
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise _cannot_import(error) from error
    from moorage.plugins.llama.engine import LlamaEngine

    return LlamaEngine(backend, config.home)


@hookimpl
def moorage_prepare_child() -> None:
    for module in ("engine", "generation"):
        import_module(f"{__name__}.{module}")


@hookimpl
def moorage_find_backends(config: Config, devices: Sequence[Device]) -> Sequence[Backend]:
    from moorage.plugins.llama.backends.install import find_backends

    return find_backends(config, devices)


@hookimpl
def moorage_register_commands() -> Sequence[Command]:
    from moorage.plugins.llama.backends.install import COMMANDS

    return COMMANDS


def _cannot_import(error: Exception) -> BackendError:
    """A build with a GPU backend linked in does not load at all without that GPU's libraries."""
    from moorage.sdk.packages import reinstall_command

    if missing := re.search(r"(\S+): cannot open shared object file", str(error)):
        return BackendError(
            f"The installed llama-cpp-python needs {missing[1]}, which cannot be found.",
            f"Install it. Or put back an engine for the CPU, with `{reinstall_command()}`, and then run "
            "`moorage backend install`.",
            problem="dependency_missing",
        )
    return BackendError(
        f"The installed llama-cpp-python cannot be loaded: {error}.",
        "Reinstall it, and check that LLAMA_CPP_LIB_PATH is unset.",
        problem="backend_incomplete",
    )
