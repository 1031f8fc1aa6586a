"""A plugin whose models, named in `PARROTS`, repeat the last message a character at a time.

A file in the server's home holds every reply: `hold-start` before its first token, and `hold-rest` after it.
"""

import asyncio
import hashlib
import os
import struct
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from moorage import sdk

DETAILS = sdk.ModelDetails(format="parrot", capabilities=("completion", "embedding"), context_length=4096)
TURN = asyncio.Lock()
MODELS = {
    name: sdk.Model(
        name=name,
        files=(),
        digest=hashlib.sha256(name.encode()).hexdigest(),
        size_bytes=int(os.environ.get("PARROT_BYTES", 0)),
        modified=datetime.fromtimestamp(0, UTC),
        details=replace(DETAILS, family=os.environ.get("PARROT_FAMILY", "")),
        system="the operator's own system prompt",
    )
    for name in os.environ["PARROTS"].split()
}


async def held(name):
    while Path(os.environ["MOORAGE_HOME"], name).exists():  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.01)


async def in_turn(request, call_next):
    async with TURN:
        events = [event async for event in call_next(request)]
    for event in events:
        yield event


class Parrot(sdk.ExternalModel):
    async def serve(self, request, caller):
        if isinstance(request, sdk.EmbedRequest):
            yield sdk.Embeddings(vectors=tuple(struct.pack("<f", len(text)) for text in request.inputs))
            return
        source = request.input
        texts = (
            [m.text for m in source.messages if m.role != "system"]
            if isinstance(source, sdk.Chat)
            else [source.text]
        )
        reply = {
            "caller?": f"{caller.key} {caller.priority} {caller.preemptible}",
            "history?": "|".join(texts),
        }.get(texts[-1], texts[-1])
        usage = sdk.Usage(prompt_tokens=len("".join(texts)), completion_tokens=len(reply))
        yield sdk.Started(prompt_tokens=usage.prompt_tokens)
        await held("hold-start")
        for character in reply:
            await asyncio.sleep(float(os.environ.get("PARROT_SECONDS", 0)))
            yield sdk.Text(character)
            await held("hold-rest")
        yield sdk.Finished(reason="stop", usage=usage)


@sdk.hookimpl
def moorage_list_models():
    return list(MODELS.values())


@sdk.hookimpl
def moorage_resolve_model(reference):
    return MODELS.get(sdk.canonical_name(reference))


@sdk.hookimpl
def moorage_open_model(model):
    return Parrot() if model.details.format == "parrot" else None


@sdk.hookimpl
def moorage_wrap_request(request, call_next):
    """Marks a raw prompt each time that it passes, or has its choices go one after another."""
    text = source.text if isinstance(source := getattr(request, "input", None), sdk.Completion) else ""
    if text.startswith("mark"):
        return call_next(replace(request, input=replace(source, text=f"{text}!")))
    return in_turn(request, call_next) if text.startswith("in turn") else None
