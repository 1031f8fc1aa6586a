"""A model's chat format: picks the template for each request."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache

from msgspec import structs

from moorage.plugins.chat import completions
from moorage.plugins.chat.capabilities import ANSWER, FOLLOW_UP, QUESTION, SYSTEM, Capabilities
from moorage.plugins.chat.controls import Controls
from moorage.plugins.chat.conversations import Renderer
from moorage.plugins.chat.expectations import expect_format
from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.recognition import Syntaxes
from moorage.plugins.chat.templates import compile_template, is_go
from moorage.plugins.chat.templates.base import TemplateError, Turn
from moorage.plugins.chat.templates.go import GoTemplate
from moorage.sdk import (
    BadRequestError,
    Chat,
    Completion,
    JsonFormat,
    Model,
    Rendered,
    Segment,
    Vocabulary,
    Warned,
)

_CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
_CHATML_TAGS = ("<|im_end|>", "<|im_start|>")
_NO_TEMPLATE = Warned(
    "no_chat_template",
    "This model has no chat template, so ChatML is used. If it needs another, set `template` in the config.",
)
_PLACEHOLDER = re.compile(r"\s*\{\{-?\s*\.Prompt\s*-?\}\}\s*")
"""What Ollama stores for a model whose prompts it builds in code."""


class ModelFormat:
    """Templates are compiled on first use, so that a broken one still leaves completions working."""

    def __init__(
        self, model: Model, metadata: Mapping[str, str], vocabulary: Vocabulary, syntaxes: Syntaxes
    ) -> None:
        self._configured = model.settings.template
        self._stored = model.template
        self._own = metadata.get("tokenizer.chat_template")
        self._own_for_tools = metadata.get("tokenizer.chat_template.tool_use")
        self._vocabulary = vocabulary
        self._syntaxes = syntaxes
        self._controls = Controls(vocabulary.controls)
        self._renderer = lru_cache(maxsize=8)(self._compile)

    def render(self, source: Chat | Completion, reply_format: JsonFormat | None) -> Rendered:
        if isinstance(source, Completion):
            return self._complete(source, reply_format)
        own = self._own_for_tools if source.tools and self._own_for_tools else self._own
        if source.template and source.template not in (self._configured, self._stored, self._own):
            _require_go(source.template)
        if template := source.template or self._configured:
            return self._renderer(template).render(source, reply_format)
        if own:
            return self._render_stored_or(own, source, reply_format)
        if self._stored:
            return self._renderer(self._stored).render(source, reply_format)
        return _amended(self._renderer(_CHATML).render(source, reply_format), self._as_chatml)

    def _as_chatml(self, rendered: Rendered) -> Rendered:
        return structs.replace(
            rendered,
            stop=_CHATML_TAGS,
            markers=rendered.markers | self._controls.within(*_CHATML_TAGS),
            warnings=(_NO_TEMPLATE, *rendered.warnings),
        )

    def _compile(self, source: str) -> Renderer:
        return Renderer(compile_template(source), self._vocabulary, self._controls, self._syntaxes)

    def _render_stored_or(self, own: str, chat: Chat, reply_format: JsonFormat | None) -> Rendered:
        warnings = []
        try:
            if self._stored and not _PLACEHOLDER.fullmatch(self._stored):
                stored = self._renderer(self._stored)
                roles = (message.custom_role for message in chat.messages if message.custom_role)
                if not self._stored_is_translation or any(map(stored.capabilities.names_role, roles)):
                    return stored.render(chat, reply_format)
        except TemplateError as error:
            message = f"{error.cause} That is the stored template; the GGUF's own is used instead."
            warnings.append(Warned("stored_template_failed", message))
        rendered = self._renderer(own).render(chat, reply_format)
        return _amended(rendered, lambda one: structs.replace(one, warnings=(*warnings, *one.warnings)))

    @cached_property
    def _stored_is_translation(self) -> bool:
        """Whether the stored template only restates the GGUF's own in Go, as most of Ollama's do."""
        stored = self._renderer(self._stored or "")
        try:
            own = self._renderer(self._own or "")
        except TemplateError:
            return False
        return isinstance(stored.template, GoTemplate) and self._covers(own.capabilities, stored.capabilities)

    def _covers(self, own: Capabilities, stored: Capabilities) -> bool:
        """Whether `own` writes all that `stored` does. It may add a default system prompt."""

        def outline(capabilities: Capabilities, *turns: Turn) -> str:
            return "".join(capabilities.attempt(*turns).removeprefix(self._vocabulary.bos).split())

        whole = (SYSTEM, QUESTION, ANSWER, FOLLOW_UP)
        return (
            outline(own, *whole) == outline(stored, *whole) != ""
            and outline(own, QUESTION).endswith(outline(stored, QUESTION))
            and (own.tools.lists_tools or not stored.tools.lists_tools)
            and (own.has_thinking_switch or not stored.has_thinking_switch)
        )

    def _complete(self, completion: Completion, reply_format: JsonFormat | None) -> Rendered:
        fills = completion.suffix is not None
        segments = self._infill(completion) if fills else completions.continuation(completion)
        warnings: list[Warned] = []
        lark = Lark(self._controls)
        answer = expect_format(completion, reply_format, warnings).formatted(lark)
        return Rendered(
            segments=segments, grammar=lark.finish(answer) if answer else None, warnings=tuple(warnings)
        )

    def _infill(self, completion: Completion) -> tuple[Segment, ...]:
        source = self._configured or self._stored
        if source and ".Suffix" in source and completion.suffix and not completion.raw:
            renderer = self._renderer(source)
            if isinstance(renderer.template, GoTemplate):
                escaper = renderer.escaper()
                prefix = escaper.content((*completion.images, completion.text))
                prompt = renderer.template.infill(prefix, escaper.text(completion.suffix or ""))
                return *completions.other_files(completion, self._vocabulary), *escaper.segments(prompt)
        return completions.infill(completion, self._vocabulary)


def _amended(rendered: Rendered, amend: Callable[[Rendered], Rendered]) -> Rendered:
    return structs.replace(amend(rendered), fallback=rendered.fallback and amend(rendered.fallback))


def _require_go(template: str) -> None:
    """A client may not send Jinja, because even within its work limit a template can use gigabytes."""
    if not is_go(template):
        raise BadRequestError(
            "The template in a request must be a Go template, such as `{{ .Prompt }}`.",
            "Set a Jinja template in the config or a Modelfile.",
            field="template",
        )
