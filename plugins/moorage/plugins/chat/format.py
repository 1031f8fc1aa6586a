"""A model's chat format: picks the template for each request."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache

from msgspec import structs

from moorage.plugins.chat import completions
from moorage.plugins.chat.controls import Controls
from moorage.plugins.chat.conversations import Renderer
from moorage.plugins.chat.expectations import format_schema
from moorage.plugins.chat.grammars.lark import Lark
from moorage.plugins.chat.habits import ANSWER, FOLLOW_UP, QUESTION, SYSTEM, Habits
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

    def __init__(self, model: Model, metadata: Mapping[str, str], vocabulary: Vocabulary) -> None:
        self._configured = model.settings.template
        self._stored = model.template
        self._own = metadata.get("tokenizer.chat_template")
        self._own_for_tools = metadata.get("tokenizer.chat_template.tool_use")
        self._vocabulary = vocabulary
        self._controls = Controls(vocabulary.controls)
        self._renderer = lru_cache(maxsize=8)(self._compile)

    def render(self, source: Chat | Completion, reply_format: JsonFormat | None) -> Rendered:
        if isinstance(source, Completion):
            return self._complete(source, reply_format)
        own = self._own_for_tools if source.tools and self._own_for_tools else self._own
        if source.template and source.template not in (self._configured, self._stored, self._own):
            _require_go(source.template)
        if template := source.template or self._configured or self._stored_if_it_adds or own:
            return self._renderer(template).render(source, reply_format)
        rendered = self._renderer(_CHATML).render(source, reply_format)
        return structs.replace(
            rendered,
            stop=_CHATML_TAGS,
            markers=rendered.markers | self._controls.within(*_CHATML_TAGS),
            warnings=(_NO_TEMPLATE, *rendered.warnings),
        )

    def _compile(self, source: str) -> Renderer:
        return Renderer(compile_template(source), self._vocabulary, self._controls)

    @cached_property
    def _stored_if_it_adds(self) -> str | None:
        """Ollama's templates are mostly translations of the file's own, which is more exact."""
        if not self._stored or not self._own:
            return self._stored
        if _PLACEHOLDER.fullmatch(self._stored):
            return None
        stored = self._renderer(self._stored)
        try:
            own = self._renderer(self._own)
        except TemplateError:
            return self._stored
        is_translation = isinstance(stored.template, GoTemplate) and self._covers(own.habits, stored.habits)
        return None if is_translation else self._stored

    def _covers(self, own: Habits, stored: Habits) -> bool:
        """Whether `own` writes all that `stored` does. It may add a default system prompt."""

        def outline(habits: Habits, *turns: Turn) -> str:
            return "".join(habits.attempt(*turns).removeprefix(self._vocabulary.bos).split())

        whole = (SYSTEM, QUESTION, ANSWER, FOLLOW_UP)
        return (
            outline(own, *whole) == outline(stored, *whole) != ""
            and outline(own, QUESTION).endswith(outline(stored, QUESTION))
            and (own.tools.lists_tools or not stored.tools.lists_tools)
            and (own.has_thinking_switch or not stored.has_thinking_switch)
        )

    def _complete(self, completion: Completion, reply_format: JsonFormat | None) -> Rendered:
        segments = self._infill(completion) if completion.suffix else completions.continuation(completion)
        schema, lark = format_schema(reply_format), Lark(self._controls)
        return Rendered(segments=segments, grammar=None if schema is None else lark.finish(lark.json(schema)))

    def _infill(self, completion: Completion) -> tuple[Segment, ...]:
        source = self._configured or self._stored
        if source and ".Suffix" in source and not completion.raw:
            renderer = self._renderer(source)
            if isinstance(renderer.template, GoTemplate):
                shield = renderer.shield()
                prefix = shield.content((*completion.images, completion.text))
                return shield.segments(renderer.template.infill(prefix, shield.text(completion.suffix or "")))
        return completions.infill(completion, self._vocabulary)


def _require_go(template: str) -> None:
    """Jinja's work limit is looser than a stranger should be given: it can be made to use gigabytes."""
    if not is_go(template):
        raise BadRequestError(
            "The template in a request must be a Go template, such as `{{ .Prompt }}`.",
            "Set a Jinja template in the config or a Modelfile.",
            field="template",
        )
