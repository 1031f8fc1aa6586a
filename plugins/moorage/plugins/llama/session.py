"""A context on loaded weights: the KV pool and the compute buffers that a layout asks for."""

import ctypes
import math
from typing import TYPE_CHECKING

from msgspec import structs

from moorage.plugins.llama import engine_log, ggml
from moorage.plugins.llama.failures import explain
from moorage.plugins.llama.native import llama
from moorage.plugins.llama.weights import Weights
from moorage.sdk import BadRequestError, Layout, Media, Model, ModelSettings

if TYPE_CHECKING:
    from moorage.plugins.llama.vision import Projector

DEFAULT_BATCH = 512
SPECULATIVE_ROWS = 32
"""Rows of logits beyond one a sequence, for checking proposed tokens. Each costs a vocabulary of floats."""
SPARE_SEQUENCES = 12
"""For idle prefixes. Where all state is in the pool, a sequence takes next to no memory of its own."""
PACKED_INPUTS = 64
"""The most inputs that one batch of an embedder or a reranker holds."""

_FLASH_ATTENTION = {
    None: llama.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: llama.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: llama.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_STATED_POOLING = {
    str(pooling): pooling
    for pooling in (
        llama.LLAMA_POOLING_TYPE_MEAN,
        llama.LLAMA_POOLING_TYPE_CLS,
        llama.LLAMA_POOLING_TYPE_LAST,
    )
}


class Session:
    """Owns its context and its draft's, but not the weights or the projector, which outlive a resize.

    The engine aborts the process on a batch of over `n_batch` tokens or `n_outputs_max` rows of logits.
    """

    def __init__(self, weights: Weights, layout: Layout, settings: ModelSettings, pooling: int | None = None):
        """With a `pooling` it embeds or reranks; without, it generates. May raise `OutOfMemoryError`."""
        params = _parameters(layout, settings)
        spare = 0
        if pooling is None:
            _size_for_generating(params, layout)
            if settings.prefix_cache and weights.memory == "full":
                spare = _add_spare_sequences(params)
        else:
            # A position beyond the trained length would index past a learned table of positions.
            layout = structs.replace(layout, context=min(layout.context, weights.trained_context))
            _size_for_pooling(params, layout, weights, pooling)
        with engine_log.capture(echo=not weights.dry) as self.log:
            context = llama.llama_init_from_model(weights.model, params)
        if not context:
            what = f"A context of {layout.context:,} tokens could not be made"
            raise explain(self.log, what, _remedy(layout, settings))
        self.weights = weights
        self.model = weights.model
        self.vocab = weights.vocab
        self.metadata = weights.metadata
        self.n_vocab = weights.n_vocab
        self.context = context
        self.layout = layout
        self.pooling = pooling
        # The engine rounds the pool up. What was asked for is the limit that users are told.
        self.n_ctx: int = min(layout.context, llama.llama_n_ctx(context))
        self.n_batch: int = llama.llama_n_batch(context)
        self.n_ubatch: int = llama.llama_n_ubatch(context)
        self.parallel: int = llama.llama_n_seq_max(context) - spare
        self.spare_sequences = spare
        self.n_outputs_max: int = params.n_outputs_max or self.n_batch
        self.draft: Session | None = None
        self.projector: Projector | None = None
        if count := len(weights.adapters):
            adapters = (llama.llama_adapter_lora_p_ctypes * count)(*weights.adapters)
            llama.llama_set_adapters_lora(context, adapters, count, (ctypes.c_float * count)(*[1.0] * count))

    @property
    def computes_on_cpu(self) -> bool:
        """Whether the CPU has any layer, or any experts."""
        on_gpus = sum(share.layers for share in self.layout.gpus)
        return bool(self.layout.cpu_experts or on_gpus <= llama.llama_model_n_layer(self.model))

    def decode_media(self, media: Media, sequence: int, position: int) -> int | None:
        """Append an image to a sequence, with no logits. Call it on the decode thread.

        Return the next position, or None if the pool had no room. Then, as after a `MoorageError`, part of
        the image may be left in the sequence: clear it.
        """
        if self.projector is None:
            raise BadRequestError("This model cannot see images.", "Send text only.")
        return self.projector.decode(self, media, sequence, position)

    def close(self) -> None:
        """Free the context, and the draft's. Nothing may use either afterwards."""
        if self.draft is not None:
            self.draft.close()
        llama.llama_free(self.context)


def open_session(model: Model, weights: Weights, draft: Weights | None, layout: Layout) -> Session:
    """The session that `layout` stands for. A dry run and a load both come here, so they cannot disagree."""
    session = Session(weights, layout, model.settings, pooling_of(model, weights))
    if draft is not None:
        try:
            session.draft = Session(draft, layout, model.settings)
        except BaseException:
            session.close()
            raise
    return session


def pooling_of(model: Model, weights: Weights) -> int | None:
    """How the model makes one row of a whole input; None if it generates text instead."""
    stated = weights.fact("pooling_type")
    if "rerank" in model.details.capabilities or stated == str(llama.LLAMA_POOLING_TYPE_RANK):
        return int(llama.LLAMA_POOLING_TYPE_RANK)
    if stated in _STATED_POOLING or "embedding" in model.details.capabilities:
        return int(_STATED_POOLING.get(stated, llama.LLAMA_POOLING_TYPE_MEAN))
    return None


def batch_size(layout: Layout) -> int:
    """How many tokens a generating session decodes at once: never fewer than one for each sequence."""
    return min(layout.context, max(layout.batch or DEFAULT_BATCH, layout.parallel))


def flash_attention(settings: ModelSettings) -> int:
    return int(_FLASH_ATTENTION[settings.flash_attention])


def _parameters(layout: Layout, settings: ModelSettings) -> llama.llama_context_params:
    params: llama.llama_context_params = llama.llama_context_default_params()
    params.n_threads = params.n_threads_batch = layout.threads
    params.type_k = params.type_v = ggml.type_named(layout.kv_cache)
    params.flash_attn_type = flash_attention(settings)
    params.kv_unified = True
    params.swa_full = False
    params.no_perf = True
    return params


def _size_for_generating(params: llama.llama_context_params, layout: Layout) -> None:
    params.n_ctx = layout.context
    params.n_seq_max = min(layout.parallel, layout.context)
    params.n_batch = params.n_ubatch = batch_size(layout)
    params.n_outputs_max = min(params.n_batch, layout.parallel + SPECULATIVE_ROWS)


def _add_spare_sequences(params: llama.llama_context_params) -> int:
    """Return how many. The engine sets a row of logits aside for each sequence."""
    room = min(params.n_outputs_max, llama.llama_max_parallel_sequences()) - params.n_seq_max
    spare: int = max(0, min(SPARE_SEQUENCES, room))
    params.n_seq_max += spare
    return spare


def _size_for_pooling(
    params: llama.llama_context_params, layout: Layout, weights: Weights, pooling: int
) -> None:
    sequences = layout.parallel if weights.memory == "recurrent" else PACKED_INPUTS
    in_pieces = weights.fact("attention.causal") != "false" and pools_last_token(weights, pooling)
    at_once = min(layout.context, layout.batch or DEFAULT_BATCH) if in_pieces else layout.context
    # The engine aborts unless a full batch divides evenly among the sequences.
    params.n_ctx = params.n_batch = math.ceil(layout.context / sequences) * sequences
    params.n_ubatch = math.ceil(at_once / sequences) * sequences
    params.n_seq_max = sequences
    params.n_outputs_max = 0
    params.embeddings = True
    params.pooling_type = pooling


def pools_last_token(weights: Weights, pooling: int | None) -> bool:
    """If so, and attention is causal, an input can be read in pieces, which takes far less memory."""
    ranks_as_a_chat = pooling == llama.LLAMA_POOLING_TYPE_RANK and weights.architecture == "qwen3"
    return bool(pooling == llama.LLAMA_POOLING_TYPE_LAST or ranks_as_a_chat)


def _remedy(layout: Layout, settings: ModelSettings) -> str:
    if layout.kv_cache.startswith("q") and settings.flash_attention is False:
        return 'Remove `flash_attention = false`, or set kv_cache = "f16".'
    if layout.kv_cache != "f16":
        return f'Try kv_cache = "f16": not every model and device can use "{layout.kv_cache}".'
    return "Check the model's `context`, `batch` and `flash_attention` settings."
