"""A green-list watermark, after Kirchenbauer et al., "A Watermark for Large Language Models" (2023).

    [plugins.watermark]
    key = "a long random secret"

The key and the previous token make a quarter of the vocabulary green, and every reply favours green tokens.
POST /watermark/detect takes a `model` and a `text`. A `z_score` above 4 is strong evidence of the watermark.
"""

import hmac
import math
import struct
from itertools import pairwise
from typing import Annotated

from msgspec import Meta

from moorage import sdk

GREEN_SHARE = 0.25


class Settings(sdk.Settings, frozen=True, kw_only=True):
    key: Annotated[str, Meta(min_length=16)]
    bias: Annotated[float, Meta(gt=0, le=100)] = 2.0


manifest = sdk.Manifest(requires=">=0.3", settings=Settings)


def is_green(key, previous, token):
    """A keyed multiply-shift hash, which gives the same answers for one token and for a uint64 array."""
    multiplier, offset = struct.unpack_from("<QQ", hmac.digest(key.encode(), b"%d" % previous, "sha256"))
    return (multiplier * token + offset) & (2**64 - 1) < int(GREEN_SHARE * 2**64)


@sdk.hookimpl
def moorage_logits_processor(config):
    import numpy as np

    settings = config.plugin_settings("watermark", Settings)

    def process(tokens, logits):
        if tokens:
            green = is_green(settings.key, tokens[-1], np.arange(len(logits), dtype=np.uint64))
            logits += green * np.float32(settings.bias)

    return process


@sdk.hookimpl
def moorage_register_routes(host):
    from moorage.sdk.web import Wire, json_response, json_route

    class Body(Wire):
        model: str
        text: Annotated[str, Meta(max_length=20_000)]  # it is scored on the event loop

    async def detect(exchange):
        body = exchange.read(Body)
        key = host.config.plugin_settings("watermark", Settings).key
        # A repeated pair is no new evidence: counting it again would accuse any repetitive text.
        pairs = set(pairwise(await host.tokenize(body.model, body.text, exchange.caller)))
        if not pairs:
            raise sdk.BadRequestError("The text has fewer than two tokens.", "Send a longer text.")
        green = sum(is_green(key, previous, token) for previous, token in pairs)
        expected = GREEN_SHARE * len(pairs)
        z_score = (green - expected) / math.sqrt(expected * (1 - GREEN_SHARE))
        return json_response({"scored": len(pairs), "green": green, "z_score": z_score})

    return [json_route(host, "/watermark/detect", detect, body=Body)]
