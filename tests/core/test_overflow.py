import pytest

from moorage.core.runner.overflow import fit
from moorage.core.runner.prompt import Prompt
from moorage.core.runner.protocol import Outgrown
from moorage.sdk import Chat, GenerateRequest, Message, Options, Plain, PromptTooLongError, Rendered, ToolCall


def message(role, text):
    calls = (ToolCall(name="f", arguments=""),) if role == "call" else ()
    return Message(role="assistant" if calls else role, content=(text.ljust(10),), tool_calls=calls)


def build(chat):
    """Ten tokens a message."""
    segments = tuple(Plain(each.text.strip()) for each in chat.messages)
    return Prompt(
        items=[], length=sum(len(each.text) for each in chat.messages), rendered=Rendered(segments=segments)
    )


def request(script, overflow="truncate"):
    messages = tuple(message(word.rstrip("0123456789"), word) for word in script.split())
    return GenerateRequest(
        model="m", input=Chat(messages=messages), overflow=overflow, options=Options(num_predict=5)
    )


@pytest.mark.parametrize(
    ("script", "context", "kept"),
    [
        ("system user1 assistant1 user2 assistant2 user3", 50, "system user2 assistant2 user3"),
        ("system user1 assistant1 user2 assistant2 user3", 44, "system user3"),
        ("user1 call1 tool1 assistant1 user2", 45, "user2"),
        ("system user1 call1 tool1 call2 tool2 tool3", 60, "system user1 call2 tool2 tool3"),
        ("user1 assistant1 user2", 31, "user2"),
        ("user1 system assistant1 user2", 30, "system user2"),
    ],
)
def test_the_system_prompt_stays_and_a_call_goes_with_its_result(script, context, kept):
    prompt, warning = fit(request(script), build, context, context)
    assert " ".join(segment.text for segment in prompt.rendered.segments) == kept
    assert f"oldest {len(script.split()) - len(kept.split())} of" in warning.message


def test_a_prompt_that_fits_is_left_whole_however_tight_if_nothing_can_go():
    prompt, warning = fit(request("system system user1"), build, 31, 31)
    assert (prompt.length, warning) == (30, None)


def test_the_context_grows_before_anything_is_dropped():
    assert fit(request("user1 assistant1 user2"), build, 20, 100) == Outgrown(35)


@pytest.mark.parametrize(("overflow", "tokens"), [("error", 40), ("truncate", 20)])
def test_what_cannot_fit_is_refused_with_both_numbers(overflow, tokens):
    with pytest.raises(PromptTooLongError) as raised:
        fit(request("system user1 assistant1 user2", overflow), build, 20, 20)
    assert raised.value.details == {"prompt_tokens": tokens, "limit": 20, "at_least": 0}


def test_a_huge_prompt_is_refused_without_being_tokenized():
    huge = GenerateRequest(model="m", input=Chat(messages=(message("user", "x" * 1_000_000),)))
    with pytest.raises(PromptTooLongError, match="at least 15,625 tokens"):
        fit(huge, lambda _: pytest.fail("it was tokenized"), 2048, 8192)


def test_a_long_chat_keeps_its_start_for_many_turns_and_most_of_its_history():
    def kept(turns):
        script = "system " + "".join(f"user{n} assistant{n} " for n in range(turns)) + "user999"
        return [segment.text for segment in fit(request(script), build, 1000, 1000)[0].rendered.segments]

    prompts = [kept(turns) for turns in range(50, 150)]
    assert len({prompt[1] for prompt in prompts}) <= 5
    assert min(map(len, prompts)) >= 40
