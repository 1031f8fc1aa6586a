"""Rules for `moorage_register_syntaxes`. They try each syntax on the installed chat format."""

import json

from msgspec import structs

from moorage import sdk
from moorage.plugins.developer.conformance.rules import (
    STRANGER,
    ByteTokenizer,
    NotApplicableError,
    Subject,
    require,
    typed,
)

_ARGUMENTS = {"place": 'Port "Royal", 7', "days": 3}
_TOOL = sdk.Tool(
    name="tide_table",
    parameters={"type": "object", "properties": {"place": {"type": "string"}, "days": {"type": "integer"}}},
)
_QUESTION = sdk.Message(role="user", content=("When?",))
_CALLS = sdk.Message(
    role="assistant", tool_calls=(sdk.ToolCall(name=_TOOL.name, arguments=json.dumps(_ARGUMENTS)),) * 2
)
_TEMPLATE = "{{ tools }}{{ TAGS }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
"""It lists tools and writes no calls, so the chat format writes those itself, from the description."""


def gives_only_syntaxes(subject: Subject) -> None:
    typed(subject.call() or [], list[sdk.Syntax])


def calls_written_in_each_syntax_parse_back_and_fit_its_grammar(subject: Subject) -> None:
    from llguidance import LLMatcher, LLTokenizer

    described = [syntax for syntax in subject.call() or () if isinstance(syntax, sdk.CallSyntax)]
    if not (tagged := [syntax for syntax in described if (syntax.opening + syntax.before).strip()]):
        raise NotApplicableError("it describes no calls that begin with a tag")
    for syntax in tagged:
        chat = _chat_format(subject, syntax)
        history = chat.render(sdk.Chat(messages=(_QUESTION, _CALLS), tools=(_TOOL,)), None).segments
        prompt = "".join(segment.text for segment in history if not isinstance(segment, sdk.Image))
        reply = prompt.rpartition("<|im_start|>")[2].removesuffix("<|im_end|>")
        asked = chat.render(sdk.Chat(messages=(_QUESTION,), tools=(_TOOL,), tool_choice="required"), None)
        require(_calls(asked, reply) == [_ARGUMENTS] * 2, f'"{syntax.family}" does not parse back: {reply!r}')
        matcher = LLMatcher(LLTokenizer("byte"), asked.grammar or "", log_level=0)
        fits = matcher.consume_tokens(list(reply.encode())) and matcher.is_accepting()
        require(fits, f'the grammar of "{syntax.family}" refuses {reply!r}')


def _chat_format(subject: Subject, syntax: sdk.CallSyntax) -> sdk.ChatFormat:
    template = _TEMPLATE.replace("TAGS", json.dumps(syntax.opening + syntax.before, ensure_ascii=False))
    formats: dict[str, sdk.ChatFormat] = subject.answers(
        "moorage_load_chat_format",
        model=STRANGER,
        metadata={"tokenizer.chat_template": template},
        tokenizer=ByteTokenizer(),
        syntaxes={subject.plugin: [structs.replace(syntax, match_by_tag=True)]},
    )
    if not formats:
        raise NotApplicableError("it needs the chat plugin")
    return [*formats.values()][-1]  # the last to be asked serves every model


def _calls(rendered: sdk.Rendered, reply: str) -> list[object]:
    """The arguments of each call in `reply`, which is fed a character at a time; none if any text is left."""
    assert rendered.parser
    calls: list[str] = []
    for event in [
        *(event for one in reply for event in rendered.parser.feed(one)),
        *rendered.parser.finish(),
    ]:
        match event:
            case sdk.ToolCallStarted():
                calls.append("")
            case sdk.ToolArguments():
                calls[-1] += event.text
            case _:
                return []
    return list(map(json.loads, calls))


RULES = [gives_only_syntaxes, calls_written_in_each_syntax_parse_back_and_fit_its_grammar]
