"""From llama-server's sampling fields to `Options`."""

from typing import Any

from moorage.plugins.apis.llama_server import wire
from moorage.plugins.apis.neutral import token_limit
from moorage.sdk import BadRequestError, Options
from moorage.sdk.web import Exchange, FieldReader, quoted

_MOST_BIASED_TEXTS = 256
_STRONGEST_BIAS = 100
_NEUTRAL: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1},
}
"""Each sampler, in the order in which they run, with the options that switch it off."""


async def options_of(exchange: Exchange, model: str, body: wire.Generating) -> Options:
    given: dict[str, Any] = {name: getattr(body, name, None) for name in Options.__struct_fields__}
    limit = token_limit(body.max_tokens if body.n_predict is None else body.n_predict)
    given["num_predict"] = 1 if limit == 0 else limit  # the prompt is read only on the way to a token
    given["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
    given["logit_bias"] = await _biases(exchange, model, body)
    if isinstance(body.temperature, int | float) and body.temperature < 0:
        given["temperature"] = 0
    if body.seed == 2**32 - 1:
        given["seed"] = -1
    if samplers := body.samplers.split(";") if isinstance(body.samplers, str) else list(body.samplers):
        given |= _only(samplers, exchange.fields)
    return exchange.fields.read(Options, given)


def _only(samplers: list[str], fields: FieldReader) -> dict[str, float]:
    """The options that leave just these samplers on."""
    off = {key: value for name in _NEUTRAL if name not in samplers for key, value in _NEUTRAL[name].items()}
    known = [name for name in samplers if name in _NEUTRAL]
    if known != [name for name in _NEUTRAL if name in known]:
        fields.warn("option_overridden", f"Samplers run in a fixed order: {', '.join(_NEUTRAL)}.")
    for name in samplers:
        if name == "infill":  # it drops every token below a probability of 0.2, so greedy is the nearest
            off["temperature"] = 0
            fields.warn(
                "option_overridden", 'In place of the "infill" sampler, the likeliest token is taken.'
            )
        elif name not in _NEUTRAL:
            fields.warn("unsupported_field", f"Moorage has no sampler {quoted(name)}.")
    return off


async def _biases(exchange: Exchange, model: str, body: wire.Generating) -> dict[int, float]:
    """A text stands for each of its tokens, and false bans a token."""
    given = body.logit_bias
    pairs: list[tuple[int | str, float]] = (
        [
            (int(key) if key.isascii() and key.isdigit() and len(key) < 10 else key, given[key])
            for key in given
        ]
        if isinstance(given, dict)
        else list(given)
    )
    if sum(isinstance(key, str) for key, _ in pairs) > _MOST_BIASED_TEXTS:
        cause = f'"logit_bias" has over {_MOST_BIASED_TEXTS} texts.'
        raise BadRequestError(cause, "Give their tokens.", field="logit_bias")
    biases: dict[int, float] = {}
    for key, bias in pairs:
        tokens = [key] if isinstance(key, int) else await exchange.host.tokenize(model, key, exchange.caller)
        bounded = -_STRONGEST_BIAS if bias is False else max(-_STRONGEST_BIAS, min(bias, _STRONGEST_BIAS))
        biases |= dict.fromkeys(tokens, float(bounded))
    return biases
