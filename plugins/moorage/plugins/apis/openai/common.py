"""The fields that chat completions, completions and responses have in common."""

import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from moorage.plugins.apis.neutral import describe_token, token_limit, without_billing
from moorage.plugins.apis.openai.formats import Constraining
from moorage.sdk import AdapterScale, Chat, Logprob, Message, Options
from moorage.sdk.web import Exchange, Harmless, Wire, ignored, refused

Json = dict[str, Any]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra", "persistent"]
NoFiles = Annotated[Any, refused("Moorage stores files only for batches. Send the content itself.")]


class StreamOptions(Wire, kw_only=True):
    include_usage: bool = False
    include_obfuscation: Harmless = None


class Generating(Constraining, kw_only=True):
    model: str
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    logit_bias: Any = None
    stop: str | tuple[str, ...] = ()
    # Not OpenAI's, but clients of local servers send them.
    repetition_penalty: Any = None
    n_predict: int | None = None
    cache_prompt: bool = True
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    user: Harmless = None
    id_slot: Harmless = None
    response_fields: Harmless = None
    lora: tuple[AdapterScale, ...] = ()
    samplers: Annotated[Any, ignored("To switch a sampler off, give it its neutral value.")] = None
    options: Annotated[Any, ignored("It is Ollama's. Put sampling fields at the top level.")] = None
    keep_alive: Annotated[Any, ignored("It is Ollama's. Set it in the config.")] = None


class Reasoning(Wire, kw_only=True):
    effort: Effort | None = None
    max_tokens: int | None = None
    summary: Harmless = None
    generate_summary: Harmless = None
    context: Harmless = None


class Conversing(Generating, kw_only=True):
    parallel_tool_calls: bool = True
    top_logprobs: Alternatives = 0
    think: bool | None = None
    reasoning_budget_tokens: int | None = None
    thinking_budget_tokens: int | None = None
    reasoning: Reasoning = field(default_factory=Reasoning)
    chat_template_kwargs: Json = field(default_factory=dict)
    metadata: Harmless = None
    service_tier: Harmless = None
    safety_identifier: Harmless = None
    prompt_cache_key: Harmless = None
    prompt_cache_options: Harmless = None
    prompt_cache_retention: Harmless = None
    moderation: Annotated[Any, refused("Moorage has no moderation model.")] = None


def options_of(exchange: Exchange, body: Generating, limit: int | None) -> Options:
    given = {name: getattr(body, name, None) for name in Options.__struct_fields__}
    if body.repeat_penalty is None:
        given["repeat_penalty"] = body.repetition_penalty
    given["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    given["num_predict"] = token_limit(body.n_predict if limit is None else limit)
    return exchange.fields.read(Options, given)


def chat_of(
    messages: tuple[Message, ...], body: Conversing, effort: Effort | None, grammar: str | None
) -> Chat:
    """The conversation, before its tools. Thinking is set by an effort, or else by a switch."""
    arguments = dict(body.chat_template_kwargs)
    think = body.think
    if isinstance(arguments.get("enable_thinking"), bool):
        think = arguments.pop("enable_thinking")
    budgets = (body.reasoning_budget_tokens, body.thinking_budget_tokens, body.reasoning.max_tokens)
    return Chat(
        messages=without_billing(messages),
        parallel_tool_calls=body.parallel_tool_calls,
        think=think if effort is None else effort != "none",
        effort={"none": None, "ultra": "max", "persistent": "max"}.get(effort or "none", effort),
        thinking_budget=next(
            (token_limit(tokens) for tokens in budgets if tokens is not None and tokens >= 0), None
        ),
        grammar=grammar,
        template_arguments=arguments,
    )


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def token_logprob(logprob: Logprob) -> Json:
    return describe_token(logprob) | {"top_logprobs": [describe_token(other) for other in logprob.top]}
