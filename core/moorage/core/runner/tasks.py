"""Prepares each task, off the decode thread, so that a long prompt or a hard schema stalls no reply."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import TypeVar

from msgspec import structs

from moorage.core.errors import BadRequestError, RateLimitError
from moorage.core.logits import ProcessorFactory, skip_processors
from moorage.core.process.context import ChildContext
from moorage.core.runner import embeddings, overflow, protocol
from moorage.core.runner.decoder import Decoder
from moorage.core.runner.outbox import Outbox
from moorage.core.runner.output import OutputProcessor
from moorage.core.runner.plugin_requests import read_request
from moorage.core.runner.prompt import Prompt, PromptBuilder, check_tokens
from moorage.core.runner.protocol import NamedTask, Outcome
from moorage.core.types.engine import Adapters, Generation, Job, LoadedModel, adapted_scope, combine_adapters
from moorage.core.types.events import Started, Tokens, Usage
from moorage.core.types.models import Model
from moorage.core.types.prompts import Control, Plain, Tokenizer
from moorage.core.types.requests import (
    CountTokensRequest,
    DetokenizeRequest,
    EmbedRequest,
    GenerateRequest,
    Request,
    TokenizeRequest,
)
from moorage.core.types.syntaxes import Syntax

_T = TypeVar("_T")

Action = Callable[[], object]
"""What is left of a task for the decode thread to do."""


class Preparer:
    """For one of the model's names. `wanted` has the tasks that are being prepared, and not cancelled."""

    def __init__(
        self,
        child: ChildContext,
        loaded: LoadedModel,
        decoder: Decoder,
        outbox: Outbox,
        wanted: Container[int],
        model: Model,
    ) -> None:
        self.model, self._loaded, self._wanted = model, loaded, wanted
        self.adapters: Sequence[str] = ()
        """The engine's id for each of the model's adapters, where it swaps them."""
        self._decoder, self._outbox, self._plugins = decoder, outbox, child.plugins
        given = {"config": child.config, "model": model}
        self._any_tokenizer: Tokenizer | None = (
            child.plugins.call_first("moorage_load_tokenizer", **given) or loaded.tokenizer
        )
        chat = loaded.generator and child.plugins.call_first(
            "moorage_load_chat_format",
            **given,
            metadata=loaded.metadata,
            tokenizer=self._tokenizer,
            syntaxes=child.plugins.collect("moorage_register_syntaxes", Syntax),
        )
        self._prompts = PromptBuilder(model, loaded, self._tokenizer, chat) if chat else None
        self._processors = ProcessorFactory(child.plugins, child.config, model)

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._able(self._any_tokenizer, "read text", "a language model")

    def prepare(self, number: int, task: NamedTask) -> Outcome | Action:
        decoder = self._decoder
        match task:
            case protocol.Generate():
                return self._generate(number, task)
            case protocol.PluginTask():
                request = read_request(task, self._loaded, self.model.name)
                return partial(decoder.plugin_requests.start, number, request)
            case protocol.Encode():
                return self._encode(number, task)
            case CountTokensRequest():
                return self._count(number, task)
            case TokenizeRequest():
                return self._tokenize(task)
            case DetokenizeRequest():
                check_tokens(task.tokens, self._tokenizer)
                return Tokens(text=self._tokenizer.decode(task.tokens))

    def _encode(self, number: int, task: protocol.Encode) -> Action:
        request, decoder = task.request, self._decoder
        if isinstance(request, EmbedRequest):
            embedder = self._able(self._loaded.embedder, "make embeddings", "an embedding model")
            work = embeddings.embedding_work(request, embedder, self._tokenizer, task.priority)
            queue = decoder.embeddings
        else:
            reranker = self._able(self._loaded.reranker, "rerank", "a cross-encoder")
            work = embeddings.reranking_work(request, reranker, self._tokenizer, task.priority)
            queue = decoder.rerankings
        _check_quota(request, sum(map(len, work.inputs)))
        return partial(decoder.enqueue, queue, number, work)

    def _count(self, number: int, request: CountTokensRequest) -> Tokens:
        prompt = self._builder(number, request)(request.input)
        usage = Usage(prompt_tokens=prompt.length)
        if not request.return_tokens:
            return Tokens(usage=usage)
        segments = prompt.rendered.segments
        return Tokens(
            usage=usage,
            tokens=tuple(item for item in prompt.items if isinstance(item, int)),
            text="".join(segment.text for segment in segments if isinstance(segment, Plain | Control)),
        )

    def _tokenize(self, request: TokenizeRequest) -> Tokens:
        segment = Control(request.text) if request.parse_special else Plain(request.text)
        tokens = tuple(self._tokenizer.encode([segment], add_special=request.add_special))
        pieces = tuple(map(self._tokenizer.piece, tokens)) if request.with_pieces else ()
        return Tokens(tokens=tokens, pieces=pieces)

    def _generate(self, number: int, task: protocol.Generate) -> Outcome | Action:
        request, placement = task.request, self._decoder.placement
        may_cache = request.cache_prompt and self.model.settings.prefix_cache
        build = self._builder(number, request, _scope(task) if may_cache else None)
        most = max(task.max_context * task.may_refuse, placement.context)
        overflow.check_images(request, self._loaded.image_tokens, most)
        fitted = overflow.fit(request, build, placement.context, most)
        if isinstance(fitted, protocol.Outgrown):
            return fitted
        prompt, cut = fitted
        _check_quota(request, prompt.length)
        check_tokens(tuple(request.options.logit_bias or ()), self._tokenizer)
        try:
            generation = self._generation(number, task, prompt)
        except BadRequestError:
            if prompt.rendered.fallback is None:
                raise
            prompt = structs.replace(prompt, rendered=prompt.rendered.fallback)
            generation = self._generation(number, task, prompt)
        for warning in (*prompt.rendered.warnings, *prompt.warnings, *([cut] if cut else [])):
            self._outbox.add(number, warning)
        self._outbox.send(number, Started(placement=placement, prompt_tokens=prompt.length))
        return partial(self._decoder.start, number, generation)

    def _generation(self, number: int, task: protocol.Generate, prompt: Prompt) -> Generation:
        request, rendered, adapters = task.request, prompt.rendered, self._adapters_for(task.request)
        on_end = partial(self._decoder.post, partial(self._decoder.cancel, number))
        output = OutputProcessor(
            number,
            prompt,
            self._tokenizer,
            self._outbox,
            stops=request.options.stop or (),
            return_tokens=request.return_tokens,
            on_end=on_end,
        )
        job = Job(
            prompt=prompt.items,
            tokenizer=self._tokenizer,
            options=structs.replace(request.options, stop=output.engine_stops),
            emit=output.emit,
            stopped=output.stopped,
            grammar=rendered.grammar,
            markers=rendered.markers,
            logprobs=request.logprobs,
            prompt_logprobs=request.prompt_logprobs and request.logprobs is not None,
            priority=task.priority,
            scope=adapted_scope(_scope(task), adapters),
            cache_prompt=request.cache_prompt,
            adapters=adapters,
            thinking_budget=rendered.thinking_budget,
            max_context=task.max_context if self._loaded.resizes_live else 0,
            logits_processors=self._processors.create(request, self._tokenizer, task.processors),
        )
        assert self._loaded.generator
        generation = self._loaded.generator.prepare(job)
        if not getattr(generation, "processes_logits", False):
            for warning in skip_processors(self._plugins, job.logits_processors, request, self.model):
                self._outbox.add(number, warning)
        return generation

    def _adapters_for(self, request: GenerateRequest) -> Adapters:
        asked = {each.id: each.scale for each in request.lora}
        scales = (asked.get(at, 0) if asked else own.scale for at, own in enumerate(self.model.all_adapters))
        return combine_adapters(zip(self.adapters, scales, strict=False))

    def _builder(self, number: int, request: GenerateRequest, scope: str | None = None) -> overflow.Build:
        self._able(self._loaded.generator, "generate text", "a chat model")
        if self._prompts is None:
            raise self._plugins.missing("moorage_load_chat_format", "write this model's prompts")
        return partial(self._prompts.build, request, lambda: number in self._wanted, scope)

    def _able(self, ability: _T | None, verb: str, instead: str) -> _T:
        if ability is None:
            raise BadRequestError(f'Model "{self.model.name}" cannot {verb}.', f"Use {instead}.")
        return ability


def _scope(task: protocol.Generate) -> str:
    """Only requests of one scope share what is cached of their prompts."""
    salt = task.request.cache_salt
    return f"{task.scope}\0{salt}" if salt else task.scope


def _check_quota(request: Request, tokens: int) -> None:
    if (most := request.max_prompt_tokens) is not None and tokens > most:
        cause = f"The request has {tokens:,} tokens, and its quota allows {most:,}."
        raise RateLimitError(cause, "Send less.", prompt_tokens=tokens)
