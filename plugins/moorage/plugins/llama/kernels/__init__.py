"""The `kernels` plugin: CPU kernels that are generated for this processor, and run inside llama.cpp."""

from collections.abc import Generator
from importlib import import_module

from moorage.plugins.llama.kernels.settings import KernelSettings, ModelKernelSettings
from moorage.sdk import Backend, Config, Engine, Manifest, hookimpl

manifest = Manifest(settings=KernelSettings, model_settings=ModelKernelSettings)


@hookimpl(wrapper=True)
def moorage_load_backend(config: Config, backend: Backend) -> Generator[None, Engine | None, Engine | None]:
    engine = yield
    if engine is not None and backend.engine == "llama":
        from moorage.plugins.llama.engine import LlamaEngine
        from moorage.plugins.llama.kernels.choice import GeneratedKernels

        if isinstance(engine, LlamaEngine):
            settings = config.plugin_settings("kernels", KernelSettings)
            engine.cpu_kernels = GeneratedKernels(config.home, settings, config.backends.probe_timeout)
    return engine


@hookimpl
def moorage_prepare_child() -> None:
    import_module(f"{__name__}.choice")
