"""The `options` of a request, taken as forgivingly as Ollama takes them."""

from typing import Any

from moorage.plugins.apis.neutral import token_limit
from moorage.sdk import Options
from moorage.sdk.web import Exchange, FieldReader

_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("top_p", "min_p", "typical_p"), (0, 1)),
    **dict.fromkeys(("temperature", "repeat_penalty", "mirostat_tau", "mirostat_eta"), (0, 100)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (-100, 100)),
    **dict.fromkeys(("top_k", "repeat_last_n", "num_gpu"), (-1, 2**31 - 1)),
    **dict.fromkeys(("num_ctx", "num_batch", "num_thread"), (-1, 2**31 - 1)),
    "mirostat": (0, 2),
}
_SIZES = ("num_ctx", "num_batch", "num_thread")
_WHOLE = ("top_k", "repeat_last_n", "mirostat", "seed", "num_predict", "num_gpu", *_SIZES)


def gather_options(exchange: Exchange) -> None:
    """Move options that were put at the top level to where they belong, however that is capitalised."""
    key = max((key for key in exchange.body if key.lower() == "options"), default="options")
    options = exchange.body.get(key) or {}
    if not isinstance(options, dict):
        return
    options = {name.lower(): value for name, value in options.items()}
    for name in Options.__struct_fields__:
        if name == "think" or (value := exchange.body.pop(name, None)) in (None, "", [], {}):
            continue
        outcome = "was applied" if options.get(name) is None else "yielded to the one there"
        exchange.fields.warn("misplaced_option", f'"{name}" belongs in "options". It {outcome}.')
        if options.get(name) is None:
            options[name] = value
    _settle_numbers(options, exchange.fields)
    _settle_spellings(options)
    exchange.body[key] = options


def _settle_numbers(options: dict[str, Any], fields: FieldReader) -> None:
    for name, given in options.items():
        if type(given) not in (int, float):
            continue
        least, most = _RANGES.get(name, (given, given))
        value = min(max(given, least), most)
        options[name] = value = int(value) if name in _WHOLE else value
        if value != given:
            fields.warn("option_overridden", f'"options.{name}" cannot be {given}, so it is {value}.')
    if options.get("num_predict") == 0:
        options["num_predict"] = -1
        fields.warn("option_overridden", '"options.num_predict" is 0, which Ollama takes for no limit.')


def _settle_spellings(options: dict[str, Any]) -> None:
    if isinstance(options.get("num_predict"), int):
        options["num_predict"] = token_limit(options["num_predict"])
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if isinstance(options.get("stop"), list):
        options["stop"] = [stop for stop in options["stop"] if stop != ""]
    for name in _SIZES:
        if options.get(name) in (0, -1):  # how clients spell "the default"
            del options[name]
