"""The calls and the thinking that each template in the engine's source writes are read back."""

import re

import pytest

from moorage.sdk import ThinkingSyntax
from tests.chat.support import Reply, Subject, as_shown, assistant, calling, flat, parse, result, user
from tests.chat.test_real_templates import NOT_FOR_CHAT
from tests.chat.test_thinking import HARMONY
from tests.chat.test_tool_calls import CALLS, END_OF_TURN, TOOLS

HARMONY_TAGS = ThinkingSyntax(opening=HARMONY.split("{}")[0], closing=HARMONY.split("{}")[1])
QUESTION, THOUGHT, ANSWER = "QUESTION", "Is 1 < 2?", "It is."


@pytest.fixture(scope="module")
def subjects(templates, family):
    return {name: family(name) for name in sorted(templates.keys() - NOT_FOR_CHAT.keys())}


def capabilities_of(subject, source):
    return subject.format._renderer(source).capabilities


def read_both_ways(subject, reply, **settings):
    """Parse a reply whole and a character at a time, and check that the grammar takes it."""
    rendered, fresh = subject.render(tools=TOOLS, **settings), subject.parsers(tools=TOOLS, **settings)
    shown = as_shown(subject, rendered, reply)
    whole = parse(fresh(), shown)
    return whole if whole == parse(fresh(), *shown) and subject.allows(rendered, reply) else None


def continuation(subject, *messages, **settings):
    """What the template writes for the assistant's turn, if that follows on from its own prompt."""
    asked, whole = (
        subject.prompt(user(QUESTION), *more, tools=TOOLS, **settings).partition(QUESTION)[2]
        for more in ((), messages)
    )
    rest = whole.removeprefix(asked) if whole.startswith(asked) else whole.removeprefix(asked.rstrip())
    end = END_OF_TURN.search(rest)
    return rest[: end.start()] if end and whole.startswith(asked.rstrip()) else None


def test_every_templates_calls_are_read_back(subjects, templates):
    wrong = {}
    for name, subject in subjects.items():
        capabilities, messages = (
            capabilities_of(subject, templates[name]),
            (calling(CALLS[2]), result("RESULT")),
        )
        if capabilities.channels:
            reply = continuation(subject, *messages)
        else:
            written = subject.prompt(user(QUESTION), *messages, tools=TOOLS).partition(QUESTION)[2]
            written = written[
                written.rindex(
                    capabilities.tools.codec.trigger or '{"name', 0, written.index("get_weather")
                ) :
            ]
            reply = written[: re.search(f"{END_OF_TURN.pattern}|\n+User:|$", written).start()]
        got = read_both_ways(subject, reply, think=None if capabilities.channels else False)
        if got != Reply(calls=CALLS[2:]) or capabilities.tools.unknown_syntax:
            wrong[name] = reply, got
    assert wrong == {}


def test_every_templates_thinking_is_read_back(subjects, templates):
    """Where a template leaves thinking out of past turns, the reply is made from the tags that it names."""
    wrong, count = {}, 0
    for name, subject in subjects.items():
        if not re.search(
            r"(?i)[<\[|][\w:/]*think|=self|inner_prefix|reasoning steps|analysis<", templates[name]
        ):
            continue
        capabilities, count = capabilities_of(subject, templates[name]), count + 1
        reply = continuation(subject, calling(CALLS[2], thinking=THOUGHT), result("RESULT"), think=True)
        wanted = Reply(thinking=THOUGHT, calls=CALLS[2:])
        if not (reply and THOUGHT in reply):
            tags, prompt = capabilities.tags or HARMONY_TAGS, flat(subject.render(tools=TOOLS, think=True))
            opening = "" if prompt.rstrip().endswith(tags.opening) else tags.opening
            reply, wanted = f"{opening}{THOUGHT}{tags.closing}{ANSWER}", Reply(thinking=THOUGHT, text=ANSWER)
        if (got := read_both_ways(subject, reply, think=True)) != wanted:
            wrong[name] = reply, got
    assert wrong == {} and count > 45


@pytest.mark.parametrize("reply", [calling(CALLS[2]), assistant(""), assistant("", thinking=THOUGHT)])
def test_every_template_takes_a_user_who_interrupted_the_reply(subjects, reply):
    for name, subject in subjects.items():
        prompt = subject.prompt(user(QUESTION), reply, user("INSTEAD"), tools=TOOLS)
        assert QUESTION in prompt and "INSTEAD" in prompt, name


def test_text_beside_a_call_reaches_the_prompt_or_is_warned_of(subjects):
    for name, subject in subjects.items():
        messages = user(QUESTION), calling(CALLS[2], content=("PLAN",)), result("RESULT")
        rendered = subject.render(*messages, tools=TOOLS)
        is_warned = "text_not_shown" in [warning.code for warning in rendered.warnings]
        assert ("PLAN" in flat(rendered)) != is_warned, name
        assert "get_weather" in flat(rendered).rpartition(QUESTION)[2], name
        assert not is_warned or name.startswith(("meta-llama-Llama-3", "llm-jp")), name


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("Mistral-Small-3.2-24B-Instruct-2506", "[TOOL_CALLS]"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "<tool_call>"),
    ],
)
def test_text_that_a_template_leaves_out_goes_before_its_own_calls(subjects, name, tag):
    def prompt(*texts):
        turns = [(calling(CALLS[2], content=(text,)), result(f"RESULT {tag}")) for text in texts]
        messages = [message for turn in turns for message in turn]
        return subjects[name].prompt(user(QUESTION), *messages, assistant(ANSWER), user("NEXT"), tools=TOOLS)

    written = prompt("FIRST", "", "THIRD")
    assert re.search(f"(?s)FIRST{re.escape(tag)}.*RESULT.*RESULT.*THIRD{re.escape(tag)}.*RESULT", written)
    assert written.replace("FIRST", "").replace("THIRD", "") == prompt("", "", "")


@pytest.mark.parametrize(
    "replies", [(calling(CALLS[2], content=("PLAN",)),), (assistant("PLAN"), calling(CALLS[2]))]
)
def test_a_stored_template_that_writes_either_text_or_calls_is_given_both(replies):
    subject = Subject(
        None,
        stored="{{ .Tools }}{{ range .Messages }}{{ .Role }}: {{ if .Content }}{{ .Content }}{{ else }}"
        '{{ range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", '
        '"arguments": {{ .Function.Arguments }}}</tool_call>{{ end }}{{ end }}\n{{ end }}assistant: ',
    )
    prompt = subject.prompt(user(QUESTION), *replies, result("RESULT"), tools=TOOLS)
    assert re.search("(?s)PLAN.*<tool_call>.*get_weather.*RESULT", prompt.partition(QUESTION)[2])
