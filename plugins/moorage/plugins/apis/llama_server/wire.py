"""The bodies of llama-server's requests."""

from typing import Annotated, Any

from msgspec import Meta

from moorage.plugins.apis.sampling import Sampling
from moorage.sdk import AdapterScale
from moorage.sdk.web import Harmless, NoLora, NoTemplate, Wire, ignored, refused

Token = Annotated[int, Meta(ge=0, lt=2**31)]
MOST_COMPLETIONS = 128

_NoShift = Annotated[Any, ignored("The context is never shifted.")]
_NoSampler = Annotated[Any, ignored("Moorage has no such sampler.")]
_NoTriggers = Annotated[Any, refused("Use tools on /v1/chat/completions, or a grammar for the whole answer.")]


class Named(Wire, kw_only=True):
    model: str = ""


class Generating(Sampling, kw_only=True):
    model: str = ""
    stream: bool = False
    n_predict: int | None = None
    max_tokens: int | None = None
    n_cmpl: Annotated[int, Meta(ge=1, le=MOST_COMPLETIONS)] = 1
    stop: str | tuple[str, ...] = ()
    n_indent: int = 0
    t_max_predict_ms: float = 0
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    n_probs: Annotated[int, Meta(ge=0, le=20)] = 0
    return_tokens: bool = False
    response_fields: tuple[str, ...] = ()
    samplers: str | tuple[str, ...] = ()
    logit_bias: dict[str, float | bool] | tuple[tuple[Token | str, float | bool], ...] = ()
    cache_prompt: bool = True
    id_slot: Harmless = None
    n_cache_reuse: Harmless = None
    t_max_prompt_ms: Harmless = None
    sse_ping_interval: Harmless = None
    backend_sampling: Harmless = None
    n_keep: _NoShift = None
    n_discard: _NoShift = None
    dynatemp_range: _NoSampler = None
    dynatemp_exponent: _NoSampler = None
    top_n_sigma: _NoSampler = None
    min_keep: _NoSampler = None
    ignore_eos: Annotated[Any, ignored('Ban the token that ends a reply with "logit_bias".')] = None
    timings_per_token: Annotated[Any, ignored("The last event has the timings.")] = None
    return_progress: Annotated[Any, ignored("Only comments are sent while the prompt is read.")] = None
    post_sampling_probs: Annotated[Any, refused("Probabilities are the model's own, before sampling.")] = None
    lora: tuple[AdapterScale, ...] = ()
    grammar_lazy: _NoTriggers = None
    grammar_triggers: _NoTriggers = None


class CompletionBody(Generating, kw_only=True):
    prompt: Any


class MediaPrompt(Wire, kw_only=True):
    prompt_string: str
    multimodal_data: str | tuple[str, ...] = ()


class Chunk(Wire, kw_only=True):
    text: str
    filename: str = "tmp"
    time: Harmless = None


class InfillBody(Generating, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: tuple[Chunk, ...] = ()
    prompt: str = ""


class EmbeddingBody(Wire, kw_only=True):
    model: str = ""
    content: str | tuple[str, ...] = ()
    input: str | tuple[str, ...] = ()
    embd_normalize: Annotated[int, Meta(ge=-1, le=64)] = 2
    encoding_format: Harmless = None
    lora: NoLora = None
    template: NoTemplate = None


class TokenizeBody(Named, kw_only=True):
    content: str = ""
    prompt: str = ""
    add_special: bool = False
    add_special_tokens: bool = True
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Named, kw_only=True):
    tokens: tuple[Token, ...] = ()
