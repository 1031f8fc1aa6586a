"""Running the choices of a chat completion or a completion side by side, and sending them as one reply."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Protocol

from msgspec import Struct, structs
from starlette.responses import Response

from moorage.plugins.apis.openai.common import Generating, Json, new_id
from moorage.plugins.apis.openai.errors import describe
from moorage.plugins.apis.seeds import for_choice
from moorage.plugins.apis.timings import timings
from moorage.sdk import Event, Finished, GenerateRequest, Heartbeat, MoorageError, Usage, Warned
from moorage.sdk.web import (
    SSE,
    Answer,
    Exchange,
    ReplyReader,
    Stream,
    json_response,
    reply_headers,
    sse_comment,
    sse_data,
)

MOST_CHOICES = 128


class ChoiceWriter(Protocol):
    """Writes one entry of `choices`, but for its index."""

    def deltas(self, event: Event) -> Sequence[Json]: ...

    def whole(self, answer: Answer) -> Json: ...


class Kind(Struct, frozen=True):
    """What a route calls its objects."""

    id_prefix: str
    whole: str
    chunk: str


def variants(request: GenerateRequest, count: int) -> list[GenerateRequest]:
    """`count` requests for one prompt."""
    requests, prompt_id = [], new_id("prompt-") if count > 1 else ""
    for step in range(count):
        options = for_choice(request.options, step)
        requests.append(structs.replace(request, options=options, choices=count, prompt_id=prompt_id))
    return requests


class Choices:
    """`count` neighbours share each prompt, whose tokens are counted once."""

    def __init__(self, kind: Kind, body: Generating, writers: Sequence[ChoiceWriter], count: int) -> None:
        self._body = body
        self._writers = writers
        self._count = count
        self._usage: dict[int, Usage] = {}
        self._head: Json = {
            "id": new_id(kind.id_prefix),
            "object": kind.chunk if body.stream else kind.whole,
            "created": int(time.time()),
            "model": body.model,
        }

    async def answer(self, exchange: Exchange, requests: Sequence[GenerateRequest]) -> Response:
        readers = [exchange.generate(request) for request in requests]
        if self._body.stream:
            # Only the first is awaited: the others may be queued behind it.
            await readers[0].open(heartbeats=True)
            return Stream(self._chunks(readers), SSE, _failure, readers[0].headers)
        answers = await _collect(readers)
        self._usage = {index: answer.finished.usage for index, answer in enumerate(answers)}
        choices = [{"index": at, **self._writers[at].whole(answer)} for at, answer in enumerate(answers)]
        warnings = [warning for reader in readers for warning in reader.warnings]
        reply = self._head | {"choices": choices, "usage": self._total()} | self._timings()
        return json_response(reply, reply_headers(readers[0].placement, warnings))

    async def _chunks(self, readers: Sequence[ReplyReader]) -> AsyncGenerator[bytes, None]:
        streams = [reader.chunks(partial(self._encode, index)) for index, reader in enumerate(readers)]
        async with aclosing(streams[0] if len(streams) == 1 else _interleave(streams)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _encode(self, index: int, event: Event) -> bytes:
        if isinstance(event, Heartbeat):
            return sse_comment("waiting")
        if isinstance(event, Warned):
            return sse_comment(f"warning: {event.message}")
        deltas = self._writers[index].deltas(event)
        chunks = [{**self._head, "choices": [{"index": index, **delta}]} for delta in deltas]
        if isinstance(event, Finished):
            self._usage[index] = event.usage
        if len(self._usage) < len(self._writers):
            return b"".join(map(sse_data, chunks))
        if self._body.stream_options.include_usage:
            chunks.append(self._head | {"choices": [], "usage": self._total()})
        chunks[-1] |= self._timings()
        return b"".join(map(sse_data, chunks)) + b"data: [DONE]\n\n"

    def _timings(self) -> Json:
        """Several choices overlap in time, and so have none."""
        return {"timings": timings(self._usage[0])} if len(self._writers) == 1 else {}

    def _total(self) -> Json:
        usages = [self._usage[index] for index in sorted(self._usage)]
        firsts = [  # of each prompt's choices, the one that computed it
            max(usages[at : at + self._count], key=lambda usage: (usage.prompt_tokens, -usage.cached_tokens))
            for at in range(0, len(usages), self._count)
        ]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(usage.completion_tokens for usage in self._usage.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(usage.reasoning_tokens for usage in self._usage.values())
            },
        }


def _failure(error: MoorageError) -> bytes:
    return sse_data({"error": describe(error)})


async def _collect(readers: Sequence[ReplyReader]) -> list[Answer]:
    if len(readers) == 1:
        return [await readers[0].collect()]
    tasks = [asyncio.create_task(reader.collect()) for reader in readers]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _interleave(streams: Sequence[AsyncGenerator[bytes, None]]) -> AsyncGenerator[bytes, None]:
    """The chunks of all `streams`, in the order in which they were made. The first error ends them all."""
    # The queue has room for all, so no chunk can overtake an earlier one and `[DONE]` stays last.
    made: asyncio.Queue[tuple[bytes, asyncio.Future[None]] | Exception | None] = asyncio.Queue()

    async def pump(stream: AsyncGenerator[bytes, None]) -> None:
        try:
            async for chunk in stream:
                sent = asyncio.get_running_loop().create_future()
                made.put_nowait((chunk, sent))
                await sent
            made.put_nowait(None)
        except Exception as error:
            made.put_nowait(error)

    tasks = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in streams:
            while (item := await made.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item[0]
                item[1].set_result(None)
    finally:
        for task in tasks:
            task.cancel()
