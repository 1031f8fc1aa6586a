"""What the other program may answer. It is a stranger, so every value is checked as it is decoded."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Number = Annotated[float, Meta(ge=-3.4e38, le=3.4e38)]
"""One that a float32 can hold."""


class Details(Struct):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None


class Logprob(Struct):
    token: str = ""
    logprob: float | None = None
    """llama-server writes minus infinity as null."""
    id: Count | None = None
    bytes: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    top_logprobs: "list[Logprob] | None" = None


class Logprobs(Struct):
    """Chats have `content`. Completions have the other three."""

    content: list[Logprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class Call(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Delta(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None


class Choice(Struct):
    delta: Delta | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class Verbose(Struct):
    stopping_word: str | None = None


class Chunk(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    verbose: Verbose | None = field(default=None, name="__verbose")


class InfillChunk(Struct):
    """One of llama-server's `/infill`."""

    content: str | None = None
    completion_probabilities: list[Logprob] | None = None
    stop: bool = False
    stop_type: str | None = None
    stopping_word: str | None = None
    tokens_evaluated: Count | None = None
    tokens_predicted: Count | None = None
    error: Any = None

    def as_chunk(self) -> Chunk:
        reason = ("length" if self.stop_type == "limit" else "stop") if self.stop else None
        logprobs = Logprobs(self.completion_probabilities)
        choice = Choice(text=self.content, logprobs=logprobs, finish_reason=reason)
        usage = Usage(self.tokens_evaluated, self.tokens_predicted)
        return Chunk([choice], usage, self.error, Verbose(self.stopping_word))


class Counted(Struct):
    usage: Usage


class Embedding(Struct):
    index: int
    embedding: Annotated[list[Number], Meta(min_length=1)]


class Embeddings(Struct):
    data: list[Embedding]
    usage: Usage | None = None


class Score(Struct):
    index: int
    relevance_score: Number


class Scores(Struct):
    results: list[Score]
    usage: Usage | None = None


class Token(Struct):
    id: Count
    piece: str | list[Annotated[int, Meta(ge=0, le=255)]]
    """Bytes, where it is not UTF-8."""


class Tokens(Struct):
    tokens: list[Count]


class Pieces(Struct):
    tokens: list[Token]


class Detokenized(Struct):
    """As llama-server spells it, or as vLLM does."""

    content: str | None = None
    prompt: str | None = None


class ModelMeta(Struct):
    n_ctx: Count | None = None
    size: Annotated[int, Meta(ge=0)] | None = None
    """The bytes of its weights."""


class ListedModel(Struct):
    owned_by: str | None = None
    max_model_len: Count | None = None
    meta: ModelMeta | None = None


class Listing(Struct):
    data: Annotated[list[ListedModel], Meta(min_length=1)]
