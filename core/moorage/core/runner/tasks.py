"""Prepares each task, off the decode thread, so that a long prompt or a hard schema stalls no reply."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec import structs

from moorage.core.children.context import ProbeContext
from moorage.core.errors import BadRequestError
from moorage.core.runner import messages, overflow, pooling
from moorage.core.runner.decoding import Decoder
from moorage.core.runner.messages import Order, Outcome, Task
from moorage.core.runner.outbox import Outbox
from moorage.core.runner.prompting import Prompter, check_tokens
from moorage.core.runner.replying import Replier
from moorage.core.types.engine import Job, LoadedModel
from moorage.core.types.events import Started
from moorage.core.types.placement import Measure
from moorage.core.types.prompts import Control, Tokenizer
from moorage.core.types.requests import EmbedRequest, RerankRequest

_T = TypeVar("_T")

Action = Callable[[], object]
"""What is left of a task for the decode thread to do."""


class Preparer:
    def __init__(
        self,
        probe: ProbeContext,
        order: Order,
        loaded: LoadedModel,
        measure: Measure,
        decoder: Decoder,
        outbox: Outbox,
    ) -> None:
        self._order, self._loaded, self._measure = order, loaded, measure
        self._decoder, self._outbox, self._registry = decoder, outbox, probe.registry
        given = {"config": probe.config, "model": order.model}
        self._tokenizer: Tokenizer = (
            probe.registry.first("moorage_load_tokenizer", **given) or loaded.tokenizer
        )
        chat = loaded.generator and probe.registry.first(
            "moorage_load_chat_format", **given, metadata=loaded.metadata, tokenizer=self._tokenizer
        )
        self._prompter = Prompter(order.model, loaded, self._tokenizer, chat) if chat else None

    def prepare(self, number: int, task: Task) -> Outcome | Action:
        decoder, placement = self._decoder, self._decoder.placement
        match task:
            case messages.Generate():
                return self._generate(number, task)
            case EmbedRequest():
                embedder = self._able(self._loaded.embedder, "make embeddings", "an embedding model")
                work = pooling.embedding_work(task, embedder, self._tokenizer, placement)
                return partial(decoder.enqueue, decoder.embeddings, number, work)
            case RerankRequest():
                reranker = self._able(self._loaded.reranker, "rerank", "a cross-encoder")
                work = pooling.reranking_work(task, reranker, self._tokenizer, placement)
                return partial(decoder.enqueue, decoder.rerankings, number, work)
            case messages.CountTokens(request):
                return messages.Counted(self._prompting().build(request, request.input).length)
            case messages.Tokenize(text):
                return messages.Tokenized(self._tokenizer.encode([Control(text)], add_special=False))
            case messages.Detokenize(tokens):
                check_tokens(tokens, self._tokenizer)
                return messages.Detokenized(self._tokenizer.decode(tokens))
            case messages.DryRun(context):
                return messages.Measured(self._measure(structs.replace(self._order.layout, context=context)))
            case messages.Resize(context):
                return partial(decoder.resize_when_idle, number, context)

    def _generate(self, number: int, task: messages.Generate) -> Outcome | Action:
        request, placement = task.request, self._decoder.placement
        build = partial(self._prompting().build, request)
        fitted = overflow.fit(request, build, placement.context, max(task.max_context, placement.context))
        if isinstance(fitted, messages.Outgrown):
            return fitted
        prompt, cut = fitted
        check_tokens(tuple(request.options.logit_bias or ()), self._tokenizer)
        on_end = partial(self._decoder.post, partial(self._decoder.cancel, number))
        replier = Replier(number, prompt, self._outbox, return_tokens=request.return_tokens, on_end=on_end)
        stop = (*(request.options.stop or ()), *prompt.rendered.stop)
        job = Job(
            prompt=prompt.items,
            tokenizer=self._tokenizer,
            options=structs.replace(request.options, stop=stop),
            emit=replier.emit,
            grammar=prompt.rendered.grammar,
            markers=prompt.rendered.markers,
            logprobs=request.logprobs,
            scope=task.scope,
        )
        assert self._loaded.generator
        generation = self._loaded.generator.prepare(job)
        for warning in (*prompt.rendered.warnings, *([cut] if cut else [])):
            self._outbox.add(number, warning)
        self._outbox.send(number, Started(placement=placement, prompt_tokens=prompt.length))
        return partial(self._decoder.start, number, generation)

    def _prompting(self) -> Prompter:
        self._able(self._loaded.generator, "generate text", "a chat model")
        if self._prompter is None:
            raise self._registry.missing("moorage_load_chat_format", "write this model's prompts")
        return self._prompter

    def _able(self, ability: _T | None, verb: str, instead: str) -> _T:
        if ability is None:
            raise BadRequestError(f'Model "{self._order.model.name}" cannot {verb}.', f"Use {instead}.")
        return ability
