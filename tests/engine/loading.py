"""Opening the real engine in the test's own process, on the CPU."""

from functools import cache
from pathlib import Path

import numpy as np
from msgspec import structs

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.engine import LlamaEngine
from moorage.plugins.llama.kernels.choice import GeneratedKernels
from moorage.plugins.llama.kernels.settings import KernelSettings
from moorage.plugins.sources.descriptions import describe
from moorage.sdk import CPU, Backend, Layout, ModelSettings
from moorage.sdk.gguf import shards_of
from tests.conftest import CACHE


@cache
def cpu_engine():
    engine = LlamaEngine(Backend(name="cpu", engine="llama", kind="cpu", devices=(CPU,)))
    engine.cpu_kernels = GeneratedKernels(str(CACHE), KernelSettings(), 60)
    return engine


def cpu_binding():
    return {CPU: cpu_engine().devices()[0]}


def model_of(path, *, adapters=(), draft=None, projector=None, kernels="auto", **settings):
    """`draft`, `projector` and each adapter are paths; the rest are model settings."""
    model = describe(Path(path).stem, shards_of(Path(path)), projector=projector and Path(projector))
    return structs.replace(
        model,
        adapters=tuple(map(str, adapters)),
        draft=draft and str(draft),
        settings=ModelSettings(**{"extra": {"kernels": kernels}} | settings),
    )


def layout_of(model, **changes):
    settings = model.settings
    layout = Layout(
        context=settings.context or 512,
        parallel=settings.parallel,
        kv_cache=settings.kv_cache,
        threads=settings.threads or 1,
        batch=settings.batch,
        projector=CPU if model.projector else None,
        mtp=model.details.family == "qwen35" and cpu_engine().inspect(model).has_mtp,
    )
    return structs.replace(layout, **changes)


def load(path, **options):
    """A loaded model, for the caller to `close`. The options are those of `model_of`."""
    model = model_of(path, **options)
    loaded = cpu_engine().load(model, layout_of(model), cpu_binding())
    loaded.session.use_adapters(loaded.session.weights.adapters.load_all(model.all_adapters))  # for `decode`
    return loaded


def measure(path, **options):
    model = model_of(path, **options)
    return cpu_engine().measure(model, layout_of(model), cpu_binding())


def decode(session, tokens, *, sequence=0, position=0):
    """Append `tokens` to a sequence, behind the generator's back, and return the logits after the last."""
    batch = llama.llama_batch_ext_init(session.context)
    for offset, token in enumerate(tokens):
        index = llama.llama_batch_ext_add_token(batch, sequence, token)
        llama.llama_batch_ext_set_pos(batch, index, (llama.llama_pos * 4)(*[position + offset] * 4))
    llama.llama_batch_ext_set_output_logits(batch, len(tokens) - 1, True)
    assert llama.llama_process(session.context, llama.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
    llama.llama_batch_ext_free(batch)
    return np.ctypeslib.as_array(llama.llama_get_logits_ith(session.context, -1), (session.n_vocab,)).copy()
