"""From a request to a `Job`: its size, and keyed hashes of its prompt's prefixes."""

import hashlib
from collections.abc import Iterator

from msgspec import json, structs

from moorage.plugins.pool.choice import Job
from moorage.plugins.pool.secret import Secret
from moorage.sdk import (
    BACKGROUND_PRIORITY,
    Caller,
    Chat,
    GenerateRequest,
    Request,
    estimate_prompt_tokens,
)

_BLOCK_BYTES = 1024
_BYTES_PER_TOKEN = 4
_REPLY_TOKENS = 100
"""The part of a reply whose time counts. A reader waits for its start, and is then slower than the model."""


def job_of(model: str, request: Request, caller: Caller, secret: Secret) -> Job:
    background = caller.priority >= BACKGROUND_PRIORITY
    if type(request) is not GenerateRequest:
        return Job(
            model=model, prompt_tokens=estimate_prompt_tokens(request), reply_tokens=1, background=background
        )
    # Keys share no prefix cache, so they share no hash, and one key's prompts never steer another's requests.
    hasher, size, prefixes = secret.hasher(json.encode([caller.key, request.cache_salt, model]), 8), 0, []
    for part in _parts(request):
        for start in range(0, len(part), _BLOCK_BYTES):
            hasher.update(block := part[start : start + _BLOCK_BYTES])
            size += len(block)
            prefixes.append((int.from_bytes(hasher.digest()), size // _BYTES_PER_TOKEN))
    limit = request.options.num_predict
    return Job(
        model=model,
        prompt_tokens=size // _BYTES_PER_TOKEN,
        reply_tokens=_REPLY_TOKENS if limit is None or limit < 1 else min(limit, _REPLY_TOKENS),
        prefixes=tuple(prefixes) if request.cache_prompt else (),
        background=background,
    )


def worth_publishing(job: Job) -> list[int]:
    """The last two hashes find the next turn. A few before them find a shared start to within a half."""
    count = len(job.prefixes)
    places = {*(2**power for power in range(count.bit_length())), count - 1, count}
    return [job.prefixes[place - 1][0] for place in sorted(places) if place > 0]


def _parts(request: GenerateRequest) -> Iterator[bytes]:
    """The prompt's parts, roughly in the order and at the length that the model reads them."""
    source = request.input
    if request.prefix:
        yield json.encode(request.prefix)
    if not isinstance(source, Chat):
        yield source.text.encode(errors="replace")
        return
    if source.tools:
        yield json.encode(source.tools)
    for message in source.messages:
        content = (
            part.encode(errors="replace") if isinstance(part, str) else _image_block(part.data)
            for part in message.content
        )
        calls = (json.encode(structs.astuple(call)) for call in message.tool_calls)
        yield b"\n".join((message.role.encode(), *content, *calls))


def _image_block(data: bytes) -> bytes:
    return hashlib.sha256(data).digest().ljust(_BLOCK_BYTES)
