"""Serves each kind of neutral request by a call to the other program."""

import math
import ssl
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx
import msgspec

from moorage import sdk
from moorage.plugins.upstream import requests
from moorage.plugins.upstream.passthrough import BodyChunk, PassThroughRequest, ResponseHead
from moorage.plugins.upstream.replies import (
    ReplyTranslator,
    UpstreamError,
    error_of,
    from_infill,
    server_sent_data,
)
from moorage.plugins.upstream.usage import UsageReader, estimate_prompt

_CONNECT_SECONDS = 10
_MISSHAPEN = (msgspec.DecodeError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class Client:
    def __init__(self, name: str, url: str, upstream_name: str, key: str | None, seconds: float) -> None:
        self._name, self._upstream_name = name, upstream_name
        self._listed: dict[str, Any] | None = None
        self.http = httpx.AsyncClient(
            base_url=url,
            headers={"User-Agent": f"moorage/{sdk.VERSION}"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(None if math.isinf(seconds) else seconds, connect=_CONNECT_SECONDS),
            # A connection is not kept: the program may close an idle one just as the next request is sent.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy for the internet is no way to a server of one's own
            verify=url.lower().startswith("https:") and ssl.create_default_context(),
        )

    async def context_length(self) -> int:
        """As vLLM and llama-server tell it; 0 where the program does not."""
        with suppress(httpx.RequestError, *_MISSHAPEN):
            model = await self._listing()
            return int(model.get("max_model_len") or model["meta"]["n_ctx"])
        return 0

    async def serve(self, request: sdk.Request, caller: sdk.Caller) -> AsyncGenerator[object, None]:
        headers = {"X-Request-Id": caller.request_id, "traceparent": caller.traceparent}
        headers = {name: value for name, value in headers.items() if value}
        try:
            if isinstance(request, PassThroughRequest):
                given, reader = request.arguments(self._upstream_name, headers), UsageReader()
                async with self.http.stream(request.method, request.path, **given) as response:
                    yield sdk.Started()
                    yield ResponseHead(response.status_code, dict(response.headers))
                    async for chunk in response.aiter_bytes():
                        reader.feed(chunk)
                        yield BodyChunk(chunk)
                estimate = estimate_prompt(request) if response.is_success else 0
                yield sdk.Finished(reason="stop", usage=reader.usage(estimate))
            elif type(request) is sdk.GenerateRequest:
                path, body = await self._generation(request)
                for warning in requests.warnings(request, body):
                    yield warning
                body |= {"stream": True, "stream_options": {"include_usage": True}}
                translator = ReplyTranslator(self._name, request)
                async with self._post(path, body, headers) as response:
                    yield sdk.Started()
                    async for data in server_sent_data(response.aiter_bytes()):
                        said = msgspec.json.decode(data)
                        for piece in translator.feed(from_infill(said) if path == "/infill" else said):
                            yield piece
                for event in translator.finish():
                    yield event
            else:
                yield await self._result(request, headers)
        except _MISSHAPEN as error:
            cause = (
                f'The server of model "{self._name}" gave an answer that is not in OpenAI\'s form: {error!r}.'
            )
            raise UpstreamError(cause, "Check that it serves this kind of request.") from error

    async def _listing(self) -> dict[str, Any]:
        """What the program says of its first model. It is asked until it has once answered."""
        if self._listed is None:
            reply = await self.http.get("/v1/models", timeout=_CONNECT_SECONDS)
            self._listed = None if reply.is_server_error else {}
            with suppress(*_MISSHAPEN):
                self._listed = dict(reply.json()["data"][0])
        return self._listed or {}

    async def _is_llama_server(self) -> bool:
        return (await self._listing()).get("owned_by") == "llamacpp"

    async def _generation(self, request: sdk.GenerateRequest) -> tuple[str, dict[str, Any]]:
        path, body = requests.generation(request)
        if await self._is_llama_server():
            return requests.for_llama_server(request, path, body)
        return path, body

    async def _result(self, request: sdk.Request, headers: dict[str, str]) -> sdk.Result:
        async def call(path: str, body: dict[str, Any]) -> Any:
            async with self._post(path, body, headers) as response:
                return msgspec.json.decode(await response.aread())

        match request:
            case sdk.CountTokensRequest():  # the one way that every server has: a reply of one token
                path, body = requests.generation(request)
                try:
                    count = (await call(path, body | {"max_tokens": 1}))["usage"]["prompt_tokens"]
                except sdk.PromptTooLongError as error:
                    return sdk.Tokens(usage=sdk.Usage(prompt_tokens=int(error.details["prompt_tokens"])))
                return sdk.Tokens(usage=sdk.Usage(prompt_tokens=int(count), completion_tokens=1))
            case sdk.EmbedRequest():
                answer = await call("/v1/embeddings", {"input": request.inputs})
                rows = {row["index"]: row["embedding"] for row in answer["data"]}
                usage = _usage(answer, request)
                return _embeddings(request, [rows[index] for index in range(len(request.inputs))], usage)
            case sdk.RerankRequest():
                texts = request.documents
                answer = await call(
                    "/v1/rerank", {"query": request.query, "documents": texts, "top_n": len(texts)}
                )
                scores = {row["index"]: float(row["relevance_score"]) for row in answer["results"]}
                usage = _usage(answer, request)
                return sdk.Scores(scores=tuple(scores[i] for i in range(len(texts))), usage=usage)
            case sdk.TokenizeRequest():
                if (request.with_pieces or not request.parse_special) and not await self._is_llama_server():
                    raise requests.unsupported("`with_pieces` or `parse_special`")
                found = (await call("/tokenize", requests.tokenization(request)))["tokens"]
                return _with_pieces(found) if request.with_pieces else sdk.Tokens(tokens=tuple(found))
            case sdk.DetokenizeRequest():
                answer = await call("/detokenize", {"tokens": request.tokens})
                return sdk.Tokens(text=answer["content" if "content" in answer else "prompt"])
        raise sdk.BadRequestError(f'Model "{self._name}" does not take "{request.kind}" requests.')

    @asynccontextmanager
    async def _post(
        self, path: str, body: dict[str, Any], headers: dict[str, str]
    ) -> AsyncIterator[httpx.Response]:
        content = msgspec.json.encode({"model": self._upstream_name, **body})
        headers = headers | {"Content-Type": "application/json"}
        async with self.http.stream("POST", path, content=content, headers=headers) as response:
            if not response.is_success:
                await response.aread()
                try:
                    said = response.json()
                except ValueError:
                    said = response.text
                raise error_of(
                    self._name, response.status_code, said, response.headers.get("retry-after", "")
                )
            yield response


def _usage(answer: dict[str, Any], request: sdk.Request) -> sdk.Usage:
    usage = answer.get("usage") or {}
    told = usage.get("prompt_tokens") or usage.get("total_tokens")
    return sdk.Usage(prompt_tokens=int(told or estimate_prompt(request)))


def _with_pieces(found: list[dict[str, Any]]) -> sdk.Tokens:
    """llama-server gives a piece as text, or as a list of bytes where it is not UTF-8."""
    spellings = (token["piece"] for token in found)
    pieces = tuple(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in spellings)
    return sdk.Tokens(tokens=tuple(token["id"] for token in found), pieces=pieces)


def _embeddings(request: sdk.EmbedRequest, rows: list[list[float]], usage: sdk.Usage) -> sdk.Embeddings:
    width, asked = len(rows[0]), request.dimensions
    warnings = []
    if asked is not None and not 0 < asked <= width:
        cause = f"This model's vectors have {width} dimensions, not {asked}."
        if request.exact_dimensions or asked < 1:
            raise sdk.BadRequestError(cause, f"Ask for 1 to {width}.", field="dimensions")
        warnings.append(sdk.Warned("option_overridden", cause))
    vectors = []
    for row in (row[:asked] for row in rows):
        norm = math.hypot(*row) if request.normalize else 1
        vectors.append(struct.pack(f"<{len(row)}f", *(number / norm for number in row)))
    return sdk.Embeddings(vectors=tuple(vectors), usage=usage, warnings=tuple(warnings))
