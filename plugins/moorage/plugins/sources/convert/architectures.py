"""The architectures that can be imported. To add one, add a row to `ARCHITECTURES`."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct, structs

from moorage.plugins.sources.convert.checkpoint import Checkpoint
from moorage.sdk import BadRequestError
from moorage.sdk.gguf import DamagedError

Metadata: TypeAlias = dict[str, Any]
"""GGUF keys and their values. `{arch}` in a key stands for the architecture."""

_Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]
_POOLING_TYPES = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_RANK_POOLING = 4


class UnsupportedError(BadRequestError):
    code = "import_unsupported"

    @classmethod
    def about(cls, checkpoint: Checkpoint, what: str) -> "UnsupportedError":
        return cls(
            f"{checkpoint.name} cannot be imported: {what}.",
            "Pull a GGUF repository of it instead (its name often ends in -GGUF), "
            "or convert it with llama.cpp's convert_hf_to_gguf.py.",
        )


class Rope(Struct):
    rope_type: str = ""
    type: str = "default"
    rope_theta: _Positive | None = None
    factor: _Positive = 1
    low_freq_factor: _Positive = 1
    high_freq_factor: _Positive = 4
    original_max_position_embeddings: _Count = 8192

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class Hyperparameters(Struct, kw_only=True):
    """config.json."""

    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: Annotated[int, Meta(ge=1, le=1024)]
    num_attention_heads: _Count
    max_position_embeddings: _Count
    vocab_size: Annotated[int, Meta(ge=1, le=2**21)]
    num_key_value_heads: _Count | None = None
    head_dim: Annotated[int, Meta(ge=2, le=4096)] | None = None
    hidden_act: str = ""
    rms_norm_eps: _Positive = 1e-6
    layer_norm_eps: _Positive = 1e-12
    rope_theta: _Positive = 10_000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    sliding_window: _Count | None = None
    type_vocab_size: _Count = 2
    position_embedding_type: str = "absolute"
    id2label: dict[str, Any] = {}
    tie_word_embeddings: bool = False
    attention_multiplier: _Positive = 1
    embedding_multiplier: _Positive = 1
    residual_multiplier: _Positive = 1
    logits_scaling: _Positive = 1
    shared_intermediate_size: _Count | None = None
    layer_types: list[str] | None = None
    num_local_experts: int | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def rope_base(self) -> float:
        return float(self.rope.rope_theta or self.rope_theta)


class Architecture(Struct, frozen=True, kw_only=True):
    name: str
    """The engine's name for it. The `gguf` package knows its tensors' names by this."""
    metadata: Callable[[Checkpoint, Hyperparameters], Metadata]
    activation: str
    quantization: str = "Q8_0"
    """What an import makes unless it is told otherwise."""
    dropped: str = r".*\.inv_freq"
    """Matches the tensors that the engine has no use for."""
    renamed: Mapping[str, str] = {}
    fused: Mapping[str, tuple[str, ...]] = {}
    """Tensors whose rows are several of the engine's, in equal parts."""
    interleaved: tuple[str, ...] = ()
    """Projections whose rotary halves the engine wants in pairs."""
    computed: Callable[[Hyperparameters], dict[str, list[float]]] = lambda _: {}
    """Tensors that are not in the checkpoint."""


def _llama(checkpoint: Checkpoint, config: Hyperparameters) -> Metadata:
    if config.rope.kind not in ("default", "linear", "llama3"):
        raise UnsupportedError.about(checkpoint, f'it scales positions by "{config.rope.kind}"')
    linear = {"{arch}.rope.scaling.type": "linear", "{arch}.rope.scaling.factor": float(config.rope.factor)}
    return {
        # The engine's Llama attends to everything, which is the same only within the window.
        "{arch}.context_length": min(config.max_position_embeddings, config.sliding_window or 2**31),
        "{arch}.attention.head_count_kv": config.num_key_value_heads or config.num_attention_heads,
        "{arch}.attention.key_length": config.head_size,
        "{arch}.attention.value_length": config.head_size,
        "{arch}.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "{arch}.rope.dimension_count": config.head_size,
        "{arch}.rope.freq_base": config.rope_base,
        **(linear if config.rope.kind == "linear" else {}),
    }


def _granite(checkpoint: Checkpoint, config: Hyperparameters) -> Metadata:
    return _llama(checkpoint, config) | {
        "{arch}.attention.scale": float(config.attention_multiplier),
        "{arch}.embedding_scale": float(config.embedding_multiplier),
        "{arch}.residual_scale": float(config.residual_multiplier),
        "{arch}.logit_scale": float(config.logits_scaling),
    }


def _dense_granite_4(checkpoint: Checkpoint, config: Hyperparameters) -> Metadata:
    """The class of the hybrid models also serves those with only attention and no experts."""
    if config.num_local_experts or set(config.layer_types or ()) != {"attention"}:
        raise UnsupportedError.about(checkpoint, "it has experts or state-space layers")
    if config.position_embedding_type != "rope":
        raise UnsupportedError.about(checkpoint, f'its positions are "{config.position_embedding_type}"')
    width = config.shared_intermediate_size or config.intermediate_size
    return _granite(checkpoint, config) | {"{arch}.feed_forward_length": width}


def _rope_divisors(config: Hyperparameters) -> dict[str, list[float]]:
    """Llama 3 slows the long wavelengths by `factor`, keeps the short ones, and blends those between."""
    rope = config.rope
    if rope.kind != "llama3":
        return {}
    divisors = []
    for index in range(0, config.head_size, 2):
        wavelength = 2 * math.pi * config.rope_base ** (index / config.head_size)
        turns = rope.original_max_position_embeddings / wavelength
        band = (rope.high_freq_factor - rope.low_freq_factor) or 1e-9
        kept = min(max((turns - rope.low_freq_factor) / band, 0), 1)
        divisors.append(1 / (kept + (1 - kept) / rope.factor))
    return {"rope_freqs.weight": divisors}


def _bert(checkpoint: Checkpoint, config: Hyperparameters) -> Metadata:
    if config.position_embedding_type != "absolute":
        raise UnsupportedError.about(checkpoint, f'its positions are "{config.position_embedding_type}"')
    return {
        "{arch}.attention.causal": False,
        "{arch}.attention.layer_norm_epsilon": config.layer_norm_eps,
        "tokenizer.ggml.token_type_count": config.type_vocab_size,
    }


def _embedder(checkpoint: Checkpoint, config: Hyperparameters) -> Metadata:
    return _bert(checkpoint, config) | {"{arch}.pooling_type": _pooling(checkpoint)}


class _ModernBert(Struct):
    """The rest of its config.json. Version 5 of `transformers` spells the layers and rotations anew."""

    hidden_activation: str = "gelu"
    norm_eps: _Positive = 1e-5
    local_attention: _Count = 128
    global_attn_every_n_layers: _Count = 3
    global_rope_theta: _Positive = 160_000
    local_rope_theta: _Positive | None = 10_000
    rope_parameters: dict[str, Rope] | None = None


def _modern_bert(checkpoint: Checkpoint, config: Hyperparameters) -> Metadata:
    own = checkpoint.decode("config.json", _ModernBert)
    ropes, period = own.rope_parameters or {}, own.global_attn_every_n_layers
    whole, window = (ropes.get(kind, Rope()) for kind in ("full_attention", "sliding_attention"))
    layers = enumerate(config.layer_types or ())
    is_periodic = all((kind == "full_attention") == (number % period == 0) for number, kind in layers)
    if not is_periodic or {whole.kind, window.kind} != {"default"} or own.hidden_activation != "gelu":
        raise UnsupportedError.about(checkpoint, "its layers are not those of the usual ModernBERT")
    base = float(whole.rope_theta or own.global_rope_theta)
    return {
        "{arch}.attention.causal": False,
        "{arch}.attention.layer_norm_epsilon": own.norm_eps,
        "{arch}.attention.sliding_window": own.local_attention,
        "{arch}.attention.sliding_window_pattern": period,
        "{arch}.rope.freq_base": base,
        "{arch}.rope.freq_base_swa": float(window.rope_theta or own.local_rope_theta or base),
        "{arch}.pooling_type": _pooling(checkpoint),
    }


def _cross_encoder(checkpoint: Checkpoint, config: Hyperparameters) -> Metadata:
    if (labels := len(config.id2label) or 2) != 1:
        raise UnsupportedError.about(checkpoint, f"it is a classifier with {labels} labels, not a reranker")
    return _bert(checkpoint, config) | {"{arch}.pooling_type": _RANK_POOLING}


class _Module(Struct):
    type: str
    path: str = ""


def _pooling(checkpoint: Checkpoint) -> int:
    """As sentence-transformers would pool it: by the mean, unless it says otherwise."""
    modes = ["mean"]
    for module in checkpoint.decode("modules.json", list[_Module], []):
        kind = module.type.rpartition(".")[2]
        if kind not in ("Transformer", "Pooling", "Normalize"):
            raise UnsupportedError.about(checkpoint, f"its embeddings pass through a {kind} module")
        if kind == "Pooling":
            chosen = checkpoint.decode(f"{module.path}/config.json", dict[str, Any])
            modes = [
                str(value) if key == "pooling_mode" else key.removeprefix("pooling_mode_")
                for key, value in chosen.items()
                if key.startswith("pooling_mode") and value
            ]
    if len(modes) != 1 or modes[0] not in _POOLING_TYPES:
        raise UnsupportedError.about(checkpoint, f"it pools by {' and '.join(modes) or 'nothing'}")
    return _POOLING_TYPES[modes[0]]


_LLAMA = Architecture(
    name="llama",
    metadata=_llama,
    activation="silu",
    interleaved=("attn_q", "attn_k"),
    computed=_rope_divisors,
)

ARCHITECTURES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "GraniteForCausalLM": structs.replace(_LLAMA, name="granite", metadata=_granite),
    "GraniteMoeHybridForCausalLM": structs.replace(
        _LLAMA,
        name="granite",
        metadata=_dense_granite_4,
        fused={
            "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
            "shared_mlp.output_linear": ("mlp.down_proj",),
        },
    ),
    "BertModel": Architecture(
        name="bert",
        metadata=_embedder,
        activation="gelu",
        quantization="F16",
        dropped=r"embeddings\.position_ids|(pooler|cls)\..*",
    ),
    "ModernBertModel": Architecture(
        name="modern-bert", metadata=_modern_bert, activation="gelu", quantization="F16"
    ),
    "BertForSequenceClassification": Architecture(
        name="bert",
        metadata=_cross_encoder,
        activation="gelu",
        quantization="F16",
        dropped=r"embeddings\.position_ids",
        renamed={"pooler.dense": "cls", "classifier": "cls.output"},
    ),
}


class _Identity(Struct):
    architectures: list[str] | None = None
    model_type: str = "unknown"
    quantization_config: dict[str, Any] | None = None


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    """Needs only config.json, so that a model can be refused before its weights are fetched."""
    try:
        identity = checkpoint.decode("config.json", _Identity)
    except DamagedError as error:  # Mamba's have `Infinity` in them, which is not JSON
        if b"Infinity" not in checkpoint.read("config.json"):
            raise
        raise UnsupportedError.about(checkpoint, "its config.json is not strict JSON") from error
    name = (identity.architectures or [identity.model_type])[0]
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UnsupportedError.about(checkpoint, f"its architecture is {name}, and Moorage imports {known}")
    if identity.quantization_config:
        raise UnsupportedError.about(checkpoint, "its weights are already quantised, for another engine")
    architecture = ARCHITECTURES[name]
    activation = checkpoint.decode("config.json", Hyperparameters).hidden_act
    if activation and not activation.startswith(architecture.activation):
        raise UnsupportedError.about(checkpoint, f'its activation is "{activation}"')
    return architecture


def describe_shape(checkpoint: Checkpoint, architecture: Architecture, config: Hyperparameters) -> Metadata:
    return {
        "{arch}.block_count": config.num_hidden_layers,
        "{arch}.context_length": config.max_position_embeddings,
        "{arch}.embedding_length": config.hidden_size,
        "{arch}.feed_forward_length": config.intermediate_size,
        "{arch}.attention.head_count": config.num_attention_heads,
        "{arch}.vocab_size": config.vocab_size,
        **architecture.metadata(checkpoint, config),
    }
