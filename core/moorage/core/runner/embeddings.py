"""Embedding and reranking: inputs in, one row out for each, batched across requests."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np

from moorage.core.errors import BadRequestError, Failed, MoorageError, PromptTooLongError
from moorage.core.process.context import failure
from moorage.core.runner.outbox import Outbox
from moorage.core.runner.prompt import MAX_TOKEN_CHARACTERS
from moorage.core.runner.protocol import Outcome
from moorage.core.types.engine import Embedder, Floats, Reranker
from moorage.core.types.events import Embeddings, Scores, Usage, Warned
from moorage.core.types.prompts import Plain, Tokenizer
from moorage.core.types.requests import BACKGROUND_PRIORITY, EmbedRequest, RerankRequest

_STEP_TOKENS = 4096
"""How much one step takes on, so that a large request holds up neither a small one nor a cancellation."""
_BACKGROUND_STEP_TOKENS = 512
"""The same for a step of background work, whose end an urgent request has to await."""
_MOST_STEPS_MISSED = 8


@dataclass
class Work:
    inputs: list[list[int]]
    answer: Callable[[Floats, Usage], Outcome]
    priority: int
    rows: list[Floats] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)


class PoolingQueue:
    """The requests that wait for one function of the engine. Used on the decode thread."""

    def __init__(self, compute: Callable[[Sequence[Sequence[int]]], Floats], outbox: Outbox) -> None:
        self.waiting: dict[int, Work] = {}
        self._compute = compute
        self._outbox = outbox
        self._steps_to_miss = cycle(range(_MOST_STEPS_MISSED, -1, -1))

    def step(self) -> bool:
        """Compute an equal share of the most urgent requests' inputs; return whether any are left."""
        if not self.waiting:
            return False
        shares = self._shares()
        inputs = [tokens for share in shares.values() for tokens in share]
        results = self._attempt(inputs)
        if len(inputs) > 1:  # one input's NaN reaches all that share its batch, through the attention mask
            pairs = zip(inputs, results, strict=True)
            results = [row if _is_sound(row) else self._attempt([tokens])[0] for tokens, row in pairs]
        rows = iter(results)
        for task, share in shares.items():
            work, own = self.waiting[task], [next(rows) for _ in share]
            work.rows += [row for row in own if not isinstance(row, Failed)]
            if failed := next((row for row in own if isinstance(row, Failed)), None):
                self._end(task, failed)
            elif len(work.rows) == len(work.inputs):
                self._end(task, _outcome(work))
        return bool(self.waiting)

    def _shares(self) -> dict[int, list[list[int]]]:
        """Every so often the less urgent get an input in too. Whoever is served goes to the back."""
        urgency = min(work.priority for work in self.waiting.values())
        budget = _STEP_TOKENS if urgency < BACKGROUND_PRIORITY else _BACKGROUND_STEP_TOKENS
        urgent = [task for task, work in self.waiting.items() if work.priority == urgency]
        others = [task for task, work in self.waiting.items() if work.priority > urgency]
        shares, each = {}, budget // len(urgent)
        for task in urgent:
            if budget > 0:
                shares[task] = _share(self.waiting[task], each)
                budget -= sum(map(len, shares[task]))
        if others and not next(self._steps_to_miss):
            shares[others[0]] = _share(self.waiting[others[0]], 0)
        for task in shares:
            self.waiting[task] = self.waiting.pop(task)
        return shares

    def _attempt(self, inputs: list[list[int]]) -> Sequence["Floats | Failed"]:
        try:
            return list(self._compute(inputs))
        except Exception as error:
            return [failure(error)] * len(inputs)

    def _end(self, task: int, outcome: Outcome) -> None:
        del self.waiting[task]
        self._outbox.add(task, outcome, urgent=True)


def embedding_work(request: EmbedRequest, embedder: Embedder, tokenizer: Tokenizer, priority: int) -> Work:
    frame = tokenizer.encode([Plain("")], add_special=True)
    limit = _least(embedder.max_tokens, request.options.num_ctx, request.max_input_tokens)
    if limit <= len(frame):
        cause = f"A limit of {limit} tokens leaves no room for text beside the model's own {len(frame)}."
        raise BadRequestError(cause, "Raise `truncate_prompt_tokens` or `num_ctx`.")
    inputs = [_encode(text, tokenizer, limit, add_special=True) for text in request.inputs]
    warnings = _check_lengths(inputs, limit, "Input", truncate=request.truncate)
    inputs = [_cut(tokens, limit, frame) for tokens in inputs]

    def answer(rows: Floats, usage: Usage) -> Outcome:
        notes = (*warnings, *_check_dimensions(request, rows.shape[1]))
        rows = rows[:, : request.dimensions]
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        _check_sound(np.isfinite(norms[:, 0]) & (norms[:, 0] > 0), "input")
        rows = (rows / norms if request.normalize else rows).astype("<f4")
        vectors = tuple(row.tobytes() for row in rows)
        return Embeddings(vectors=vectors, usage=usage, warnings=notes)

    return Work(inputs, answer, priority)


def reranking_work(request: RerankRequest, reranker: Reranker, tokenizer: Tokenizer, priority: int) -> Work:
    limit = _least(reranker.max_tokens, request.max_input_tokens)
    query = _encode(request.query, tokenizer, limit, add_special=False)
    taken = len(reranker.pair(query, []))
    if taken >= limit:
        raise _too_long("The query", taken, limit)
    limit = _least(limit, request.max_document_tokens and taken + request.max_document_tokens)
    documents = [_encode(text, tokenizer, limit, add_special=False) for text in request.documents]
    pairs = [reranker.pair(query, document) for document in documents]
    warnings = _check_lengths(pairs, limit, "With the query, document", truncate=request.truncate)

    def answer(scores: Floats, usage: Usage) -> Outcome:
        _check_sound(np.isfinite(scores), "document")
        are_logits = not getattr(reranker, "gives_probabilities", False)
        return Scores(scores=tuple(scores.tolist()), are_logits=are_logits, usage=usage, warnings=warnings)

    inputs = [reranker.pair(query, document[: limit - taken]) for document in documents]
    return Work(inputs, answer, priority)


def _least(*limits: int | None) -> int:
    return min(filter(None, limits))


def _is_sound(row: "Floats | Failed") -> bool:
    return not isinstance(row, Failed) and bool(np.isfinite(row).all())


def _share(work: Work, budget: int) -> list[list[int]]:
    share = []
    for tokens in work.inputs[len(work.rows) :]:
        share.append(tokens)
        if (budget := budget - len(tokens)) <= 0:
            break
    return share


def _outcome(work: Work) -> Outcome:
    usage = Usage(prompt_tokens=sum(map(len, work.inputs)), prompt_seconds=time.perf_counter() - work.began)
    try:
        return work.answer(np.stack(work.rows), usage)
    except Exception as error:
        return failure(error)


def _encode(text: str, tokenizer: Tokenizer, limit: int, *, add_special: bool) -> list[int]:
    """Tokenize no more of a text than it takes to know that it is too long."""
    head = text[: limit * MAX_TOKEN_CHARACTERS]
    tokens = tokenizer.encode([Plain(head)], add_special=add_special)
    if len(tokens) <= limit and len(head) < len(text):
        return tokenizer.encode([Plain(text)], add_special=add_special)
    return tokens


def _cut(tokens: list[int], limit: int, frame: list[int]) -> list[int]:
    """Shorten an input, keeping the closing token that the model pools over, if it adds one."""
    if len(tokens) <= limit:
        return tokens
    closing = frame[-1:] if frame[-1:] == tokens[-1:] else []
    return tokens[: limit - len(closing)] + closing


def _check_lengths(inputs: list[list[int]], limit: int, noun: str, *, truncate: bool) -> tuple[Warned, ...]:
    if [] in inputs:
        raise BadRequestError(f"{noun} {inputs.index([])} is empty.", "Leave it out.")
    long = [index for index, tokens in enumerate(inputs) if len(tokens) > limit]
    if not long:
        return ()
    if not truncate:
        raise _too_long(f"{noun} {long[0]}", len(inputs[long[0]]), limit)
    others = f", as were {len(long) - 1} more" if len(long) > 1 else ""
    message = f"{noun} {long[0]} was cut to the limit of {limit:,} tokens{others}. Split long texts."
    return (Warned("input_truncated", message),)


def _check_dimensions(request: EmbedRequest, width: int) -> tuple[Warned, ...]:
    if request.dimensions is None or 0 < request.dimensions <= width:
        return ()
    cause = f"This model's vectors have {width} dimensions, not {request.dimensions}."
    if request.exact_dimensions or request.dimensions < 1:
        raise BadRequestError(cause, f"Ask for 1 to {width}.", field="dimensions")
    return (Warned("option_overridden", cause),)


def _too_long(subject: str, tokens: int, limit: int) -> PromptTooLongError:
    return PromptTooLongError(
        f"{subject} is at least {tokens:,} tokens long, and the limit is {limit:,}.",
        "Split it into shorter texts.",
        prompt_tokens=tokens,
        limit=limit,
        at_least=1,
    )


def _check_sound(sound: "np.typing.NDArray[np.bool_]", noun: str) -> None:
    if not sound.all():
        raise MoorageError(
            f"The model gave no usable numbers for {noun} {int(sound.argmin())}.",
            f"Leave that {noun} out, or use a less quantised model.",
        )
