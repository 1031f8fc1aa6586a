"""A chat format with no model behind it, and a real grammar matcher over single bytes."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, partial

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from moorage.plugins.chat import moorage_load_chat_format, moorage_register_syntaxes
from moorage.plugins.chat.controls import Controls
from moorage.plugins.chat.replies.parser import Parser
from moorage.sdk import (
    Chat,
    Control,
    Image,
    Message,
    Model,
    ModelDetails,
    ModelSettings,
    Text,
    Thinking,
    Tool,
    ToolArguments,
    ToolCall,
    ToolCallStarted,
    Vocabulary,
    Warned,
)

END = 256
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
_CONTROL = re.compile(
    r"<[|｜][^<>\s{}'+]+[|｜]>|｜DSML｜|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_turn>|<\|turn>|<turn\|>"
    r"|\]<\]minimax\[>\["
)

WEATHER = Tool(
    name="get_weather",
    description="The weather in a city",
    parameters={
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Its name"},
            "days": {"type": "integer", "description": "How many", "minimum": 0, "maximum": 9},
            "metric": {"type": "boolean", "description": "Units", "default": False},
            "tags": {"type": "array", "description": "Filters", "items": {"type": "string"}},
        },
        "required": ["city"],
    },
)
TIME = Tool(name="get_time", description="The time now")


class ByteTokenizer:
    """Each byte is a token, then the end of a reply, then the control tokens."""

    bos_token_id = None
    eos_token_id = END

    def __init__(self, controls, added=(), infill=None):
        spellings = ["</s>", *sorted({*controls, "<s>"} - {"</s>"})]
        self.vocabulary = Vocabulary(
            size=END + len(spellings),
            controls={spelling: END + index for index, spelling in enumerate(spellings)},
            added=dict.fromkeys(added, 0),
            ends=frozenset({END}),
            bos="<s>",
            eos="</s>",
            infill=infill,
        )
        self.pieces = [bytes([byte]) for byte in range(END)] + [spelling.encode() for spelling in spellings]
        self.tokens = self.pieces[:END] + [b"\xff" + piece for piece in self.pieces[END:]]

    def __call__(self, text):
        return list(text)

    def spell(self, reply):
        """The tokens of a reply, as a model would write it."""
        parts = Controls(self.vocabulary.controls).split(reply)
        return [one for part, token in parts for one in (part.encode() if token is None else [token])]

    @cache  # noqa: B019 (a test's tokenizers may as well live on)
    def for_grammars(self):
        return LLTokenizer(TokenizerWrapper(self), slices=[])


class Subject:
    """The chat format of a model that has this template, and whose control tokens are the tags in it."""

    def __init__(
        self,
        template=CHATML,
        *,
        stored=None,
        configured=None,
        controls=(),
        metadata=None,
        syntaxes=(),
        **vocabulary,
    ):
        self.tokenizer = ByteTokenizer({*_CONTROL.findall(f"{template} {stored}"), *controls}, **vocabulary)
        model = Model(
            name="subject",
            files=(),
            digest="0" * 64,
            size_bytes=0,
            modified=datetime.now(UTC),
            details=ModelDetails(format="none"),
            template=stored,
            settings=ModelSettings(template=configured),
        )
        metadata = ({"tokenizer.chat_template": template} if template else {}) | (metadata or {})
        registered = {"other": syntaxes, "chat": moorage_register_syntaxes()}
        self.format = moorage_load_chat_format(model, metadata, self.tokenizer, registered)

    def render(self, *messages, reply_format=None, **settings):
        return self.format.render(Chat(messages=messages or (user("Hello"),), **settings), reply_format)

    def prompt(self, *messages, **settings):
        return flat(self.render(*messages, **settings))

    def parsers(self, *messages, **settings):
        """Makes any number of parsers for one request, without rendering it for each."""
        parser = self.render(*messages, **settings).parser
        return partial(Parser, parser.read, streams_calls=parser.streams_calls)

    def matcher(self, rendered):
        matcher = LLMatcher(self.tokenizer.for_grammars(), rendered.grammar, log_level=0)
        assert not matcher.is_error(), f"{matcher.get_error()}\n{rendered.grammar}"
        return matcher

    def allows(self, rendered, reply):
        matcher, tokens = self.matcher(rendered), self.tokenizer.spell(reply)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def flat(rendered):
    return "".join("<image>" if isinstance(part, Image) else part.text for part in rendered.segments)


def controls_of(rendered):
    return [part.text for part in rendered.segments if isinstance(part, Control)]


def system(*content):
    return Message(role="system", content=content)


def user(*content):
    return Message(role="user", content=content)


def assistant(*content, **fields):
    return Message(role="assistant", content=content, **fields)


def calling(*calls, **fields):
    """An assistant's message that makes calls, each given as (name, arguments) or (name, arguments, id)."""
    made = (
        ToolCall(name=name, arguments=json.dumps(values), id="".join(rest)) for name, values, *rest in calls
    )
    return Message(role="assistant", tool_calls=tuple(made), **fields)


def result(text, **fields):
    return Message(role="tool", content=(text,), **fields)


@dataclass
class Reply:
    text: str = ""
    thinking: str = ""
    calls: list = field(default_factory=list)
    """Each is a name and its arguments, which are text if they are not whole."""
    warnings: list = field(default_factory=list)


def parse(parser, *chunks):
    """Feed the chunks, check the order of the events, and join them."""
    reply, ids = Reply(), []
    for event in [*(event for chunk in chunks for event in parser.feed(chunk)), *parser.finish()]:
        match event:
            case Text(text):
                reply.text += text
            case Thinking(text):
                reply.thinking += text
            case ToolCallStarted():
                assert event.index == len(ids) and event.id not in ids
                ids.append(event.id)
                reply.calls.append((event.name, ""))
            case ToolArguments():
                assert event.index == len(ids) - 1
                reply.calls[-1] = reply.calls[-1][0], reply.calls[-1][1] + event.text
            case Warned(code):
                reply.warnings.append(code)
    for at, (name, arguments) in enumerate(reply.calls):
        with suppress(ValueError):
            reply.calls[at] = name, json.loads(arguments)
    return reply


def as_shown(subject, rendered, reply):
    """What the engine shows a parser of a reply: it leaves out the control tokens that are no markers."""
    parts = Controls(subject.tokenizer.vocabulary.controls).split(reply)
    return "".join(part for part, token in parts if token is None or part in rendered.markers)


def every_split(text):
    """Whole, one character at a time, and in two at each place. The engine never splits a character."""
    return [(text,), tuple(text), *((text[:at], text[at:]) for at in range(1, len(text)))]
