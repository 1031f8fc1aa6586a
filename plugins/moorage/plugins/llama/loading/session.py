"""A llama.cpp context on loaded weights: the KV cache and the compute buffers that a layout asks for."""

import ctypes
import math
from pathlib import Path
from typing import Protocol

from msgspec import structs

from moorage.plugins.llama.bindings import engine_log, ggml
from moorage.plugins.llama.bindings.failures import explain
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.bindings.threads import attach_pool
from moorage.plugins.llama.loading.cpu_kernels import tensors_of
from moorage.plugins.llama.loading.weights import Weights
from moorage.plugins.llama.settings import EngineSettings
from moorage.sdk import Adapters, BadRequestError, Layout, Media, Model, ModelSettings, MoorageError

DEFAULT_BATCH = 512
SPECULATIVE_ROWS = 32
"""Rows of logits beyond one a sequence, for verifying draft tokens. Each costs a vocabulary of floats."""
SPARE_SEQUENCES = 32
"""For idle prefixes and background work. With full attention, a sequence takes almost no memory itself."""
PACKED_INPUTS = 64
"""The most inputs that one batch of an embedder or a reranker holds."""

_ROLLBACK = 3
"""How many draft tokens a recurrent state can roll back on its device. Each costs a copy of the state."""

_WARM_UP_TOKENS = 32
"""From this many tokens on, a GPU uses its prefill kernels, and also computes for weights in RAM."""

_FLASH_ATTENTION = {
    None: llama.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: llama.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: llama.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_ROPE_SCALING = {
    None: llama.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED,
    "none": llama.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": llama.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": llama.LLAMA_ROPE_SCALING_TYPE_YARN,
}
_HEADS = ("cls.weight", "cls.output.weight")
_STATED_POOLING = {
    str(pooling): pooling
    for pooling in (
        llama.LLAMA_POOLING_TYPE_MEAN,
        llama.LLAMA_POOLING_TYPE_CLS,
        llama.LLAMA_POOLING_TYPE_LAST,
    )
}


class MediaDecoder(Protocol):
    def decode(self, session: "Session", media: Media, sequence: int, position: int) -> int | None: ...


class Session:
    """Owns its context and its draft's, but not the weights or the projector, which outlive a resize.

    The engine aborts the process on a batch of over `n_batch` tokens or `n_outputs_max` rows of logits.
    """

    def __init__(
        self,
        weights: Weights,
        layout: Layout,
        settings: ModelSettings,
        pooling: int | None = None,
        *,
        head_of: "Session | None" = None,
        drafted: bool = False,
    ):
        """With a `pooling` it embeds or reranks; without, it generates. May raise `OutOfMemoryError`.

        With `head_of`, it runs only the MTP head of `weights`, which drafts for that session. That
        one, like any whose tokens a model proposes, is `drafted`.
        """
        params = _parameters(layout, settings)
        if head_of is not None:
            params.ctx_type, params.ctx_other = llama.LLAMA_CONTEXT_TYPE_MTP, head_of.context
        elif drafted:
            params.n_rs_seq = _ROLLBACK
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
        if not weights.dry:
            attach_pool(context, layout.threads)
        self.weights = weights
        self.model = weights.model
        self.vocab = weights.vocab
        self.metadata = weights.metadata
        self.n_vocab = weights.n_vocab
        self.context: llama.llama_context_p = context
        self.layout = layout
        self.pooling = pooling
        # The engine rounds the KV cache up. Users are told the size that was asked for.
        self.n_ctx: int = min(layout.context, llama.llama_n_ctx(context))
        self.n_batch: int = llama.llama_n_batch(context)
        self.n_ubatch: int = llama.llama_n_ubatch(context)
        self.parallel: int = llama.llama_n_seq_max(context) - spare
        self.spare_sequences = spare
        self.n_outputs_max: int = params.n_outputs_max or self.n_batch
        self.adapters: Adapters = ()
        self.draft: Session | None = None
        self.head: Session | None = None
        self.shares_cache = bool(llama.llama_get_ctx_other(context))
        self.projector: MediaDecoder | None = None
        if head_of is not None:
            # A head with no cache to fill needs only the sampled rows, which spares a prompt the last layers.
            llama.llama_set_embeddings_nextn(head_of.context, True, self.shares_cache)
            llama.llama_set_embeddings_nextn(context, True, True)

    @property
    def computes_on_cpu(self) -> bool:
        """Whether the CPU has any layer, or any experts."""
        on_gpus = sum(share.layers for share in self.layout.gpus)
        return bool(self.layout.cpu_experts or on_gpus <= llama.llama_model_n_layer(self.model))

    def use_adapters(self, adapters: Adapters) -> None:
        """Apply these from the next decode on. That one takes longer, as it sizes its buffers anew."""
        if adapters != self.adapters:
            count, self.adapters = len(adapters), adapters
            handles = (self.weights.adapters.handle(adapter) for adapter, _ in adapters)
            scales = (ctypes.c_float * count)(*(scale for _, scale in adapters))
            llama.llama_set_adapters_lora(
                self.context, (llama.llama_adapter_lora_p_ctypes * count)(*handles), count, scales
            )

    def warm_up(self) -> None:
        """Have GPUs load their kernels and take their scratch memory now, and not in the first reply."""
        if not self.layout.gpus:
            return
        memory = llama.llama_get_memory(self.context)
        for count in (min(_WARM_UP_TOKENS, self.n_ubatch, self.n_ctx), 1):
            tokens = (llama.llama_token * count)()
            with engine_log.capture() as log:
                status = llama.llama_decode(self.context, llama.llama_batch_get_one(tokens, count))
                llama.llama_synchronize(self.context)
            if status:
                raise explain(log, "The model's first decode failed", "Run `moorage selftest`.")
            if memory:
                llama.llama_memory_clear(memory, False)
        if self.draft is not None:
            self.draft.warm_up()

    def decode_media(self, media: Media, sequence: int, position: int) -> int | None:
        """Append an image to a sequence, with no logits. Call it on the decode thread.

        Return the next position, or None if the KV cache had no room. Then, as after a `MoorageError`, part
        of the image may be left in the sequence: clear it.
        """
        if self.projector is None:
            raise BadRequestError("This model cannot see images.", "Send text only.")
        return self.projector.decode(self, media, sequence, position)

    def close(self) -> None:
        """Free the context, and the draft's. Nothing may use either afterwards."""
        for helper in filter(None, (self.draft, self.head)):
            helper.close()
        llama.llama_free(self.context)


def open_session(model: Model, weights: Weights, draft: Weights | None, layout: Layout) -> Session:
    """The session that `layout` stands for. A dry run and a load both come here, so they cannot disagree."""
    if draft is not None and draft.split.mtp:
        _check_head(weights, draft)
    drafted = draft is not None or weights.split.mtp
    session = Session(weights, layout, model.settings, pooling_of(model, weights), drafted=drafted)
    try:
        if draft is not None and not draft.split.mtp:
            session.draft = Session(draft, layout, model.settings)
        elif drafted:
            session.head = Session(draft or weights, layout, model.settings, head_of=session)
    except BaseException:
        session.close()
        raise
    return session


def _check_head(target: Weights, head: Weights) -> None:
    """The engine crashes on a head that reads another model's state."""
    width = llama.llama_model_n_embd_out
    if head.architecture.removesuffix("-assistant") != target.architecture or (
        width(head.model) != width(target.model)
    ):
        raise MoorageError(
            f"The MTP head {Path(head.files[0]).name} was made for another model.",
            "Use the one that was published with this model, or remove `draft`.",
        )


def pooling_of(model: Model, weights: Weights) -> int | None:
    """How the model makes one row of a whole input; None if it generates text instead."""
    stated, chosen = weights.hparam("pooling_type"), model.settings.pooling
    if chosen:
        stated = str(getattr(llama, f"LLAMA_POOLING_TYPE_{chosen.upper()}"))
    if "rerank" in model.details.capabilities or stated == str(llama.LLAMA_POOLING_TYPE_RANK):
        if not any(tensor.name in _HEADS for file in model.files for tensor in tensors_of(file)):
            raise BadRequestError(
                f'Model "{model.name}" is marked as a reranker, but has no classifier head to score with.',
                "Get a GGUF that was converted from the whole cross-encoder.",
            )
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
    own = EngineSettings.of(settings)
    params.type_k = ggml.type_named(layout.kv_cache)
    params.type_v = ggml.type_named(own.kv_cache_v or layout.kv_cache)
    params.rope_scaling_type = _ROPE_SCALING[own.rope_scaling]
    params.rope_freq_scale = 1 / own.rope_scale if own.rope_scale else 0
    params.rope_freq_base, params.yarn_orig_ctx = own.rope_freq_base or 0, own.yarn_orig_ctx or 0
    params.moe_cache_size = own.expert_cache if layout.cpu_experts and layout.gpus else 0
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
    """Return how many were added. The engine reserves a row of logits for each sequence."""
    room = min(params.n_outputs_max, llama.llama_max_parallel_sequences()) - params.n_seq_max
    spare: int = max(0, min(SPARE_SEQUENCES, room))
    params.n_seq_max += spare
    return spare


def _size_for_pooling(
    params: llama.llama_context_params, layout: Layout, weights: Weights, pooling: int
) -> None:
    sequences = layout.parallel if weights.memory == "recurrent" else PACKED_INPUTS
    in_pieces = weights.hparam("attention.causal") != "false" and pools_last_token(weights, pooling)
    at_once = min(layout.context, layout.batch or DEFAULT_BATCH) if in_pieces else layout.context
    # The engine aborts unless a full batch divides evenly among the sequences.
    params.n_ctx = params.n_batch = math.ceil(layout.context / sequences) * sequences
    params.n_ubatch = math.ceil(at_once / sequences) * sequences
    params.n_seq_max = sequences
    params.n_outputs_max = 0
    params.embeddings = True
    params.pooling_type = pooling


def pools_last_token(weights: Weights, pooling: int | None) -> bool:
    """Whether only the last token is pooled. With causal attention, an input can then be chunked."""
    ranks_as_a_chat = pooling == llama.LLAMA_POOLING_TYPE_RANK and weights.architecture == "qwen3"
    return bool(pooling == llama.LLAMA_POOLING_TYPE_LAST or ranks_as_a_chat)


def _remedy(layout: Layout, settings: ModelSettings) -> str:
    if values := EngineSettings.of(settings).kv_cache_v:
        return (
            f'Remove kv_cache_v = "{values}": a quantised one needs flash attention, and not every model can.'
        )
    if layout.kv_cache.startswith("q") and settings.flash_attention is False:
        return 'Remove `flash_attention = false`, or set kv_cache = "f16".'
    if layout.kv_cache != "f16":
        return f'Try kv_cache = "f16": not every model and device can use "{layout.kv_cache}".'
    return "Check the model's `context`, `batch` and `flash_attention` settings."
