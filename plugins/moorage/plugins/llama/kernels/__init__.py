"""The `kernels` plugin: CPU kernels that are generated for this processor, and run inside llama.cpp."""

from collections.abc import Generator
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from moorage.plugins.llama.kernels.settings import KernelSettings, ModelKernelSettings
from moorage.sdk import Backend, Config, Engine, Manifest, Problem, hookimpl

if TYPE_CHECKING:
    from moorage.plugins.llama.loading.cpu_kernels import CpuKernels

manifest = Manifest(settings=KernelSettings, model_settings=ModelKernelSettings)


@hookimpl(wrapper=True)
def moorage_load_backend(config: Config, backend: Backend) -> Generator[None, Engine | None, Engine | None]:
    engine = yield
    if engine is not None and backend.engine == "llama":
        from moorage.plugins.llama.engine import LlamaEngine

        if isinstance(engine, LlamaEngine):
            engine.cpu_kernels = _open(config)
    return engine


@hookimpl
def moorage_prepare_child() -> None:
    import_module(f"{__name__}.choice")


def _open(config: Config) -> "CpuKernels":
    """A broken llvmlite must not cost the engine its own kernels."""
    from moorage.plugins.llama.loading.cpu_kernels import CpuKernels

    if find_spec("llvmlite") is None:
        return CpuKernels("llvmlite is not installed")
    try:
        from moorage.plugins.llama.kernels.choice import GeneratedKernels
    except (ImportError, OSError) as error:
        message = f"Moorage's CPU kernels cannot be loaded: {error}. The engine's are used."
        remedy = 'Reinstall llvmlite, or add "kernels" to `disable` under [plugins] in the config.'
        return CpuKernels(
            "Moorage's cannot be loaded", Problem(code="kernel_failed", message=message, remedy=remedy)
        )
    return GeneratedKernels(
        config.home, config.plugin_settings("kernels", KernelSettings), config.backends.probe_timeout
    )
