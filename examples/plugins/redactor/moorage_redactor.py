"""Keeps e-mail addresses out of prompts and replies, by every way that a reply's words can leave."""

import json
import re

from msgspec import Struct, structs

from moorage import sdk

manifest = sdk.Manifest(requires=">=0.2")

SECRET = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w.-]*")
"""It holds no space, so a reply can stream a word at a time."""
ESCAPED = re.compile(r'(?:[\w.+@-]|\\u[0-9a-fA-F]{4}|\\[\\/"bfnrt])+')
"""A word with any of JSON's escapes in it, as in a tool's arguments or under a format."""
KINDS = ("generate", "count_tokens", "embed", "rerank", "tokenize", "load")


def redact_word(match):
    plain = json.loads(f'"{match[0]}"')
    return json.dumps(SECRET.sub("[redacted]", plain))[1:-1] if SECRET.search(plain) else match[0]


def redact(value):
    """Every string in a request or an event, however deep."""
    match value:
        case str():
            return ESCAPED.sub(redact_word, value)
        case tuple() | list():
            return type(value)(map(redact, value))
        case dict():
            return {redact(key): redact(item) for key, item in value.items()}
        case Struct():
            return structs.replace(value, **redact(structs.asdict(value)))
    return value


@sdk.hookimpl
async def moorage_wrap_request(request: sdk.Request, call_next):
    if request.kind not in KINDS or getattr(request, "prefix", ()):
        raise sdk.ForbiddenError("This server takes only requests that it can read.", "Send text.")
    request = structs.replace(redact(request), model=request.model)
    if isinstance(request, sdk.GenerateRequest):
        if request.logprobs is not None:
            yield sdk.Warned("redacted", "Log probabilities are withheld, as they spell out the reply.")
        request = structs.replace(request, logprobs=None, return_tokens=False)

    held = None  # the last word so far, which the next piece may make into a secret
    async for event in call_next(request):
        if held and type(event) is type(held):
            event, held = structs.replace(event, text=held.text + event.text), None
        elif held and not isinstance(event, sdk.Heartbeat | sdk.Warned):
            yield redact(held)
            held = None
        if isinstance(event, sdk.Text | sdk.Thinking | sdk.ToolArguments):
            words, space, last = event.text.rpartition(" ")
            event, held = structs.replace(event, text=words + space), structs.replace(event, text=last)
            if not space:
                continue
        yield redact(event)
