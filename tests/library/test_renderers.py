"""Models that have only the name of one of Ollama's renderers chat in their own syntax."""

import contextlib
import re

import pytest

from moorage.plugins.sources.descriptions import describe
from moorage.plugins.sources.translation.renderers import RENDERERS, template_for
from moorage.sdk import ModelDetails, Tool
from tests.chat.support import Subject, assistant, calling, parse, result, system, user
from tests.engine import tiny
from tests.library.real_ollama import Ollama
from tests.library.samples import write_gguf

FIELDS = {"city": {"type": "string", "description": "Name"}, "days": {"type": "integer", "description": "N"}}
SCHEMA = {"type": "object", "required": ["city"], "properties": FIELDS}
FUNCTION = {"name": "weather", "description": "The weather", "parameters": SCHEMA}
ARGUMENTS = {"city": "Oslo", "days": 3}
TOOLS = (Tool(**FUNCTION),)
AGENT = (system("Be brief."), user("Hi"), calling(("weather", ARGUMENTS)), result("Rain"))

DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
PAIRS = "<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key><arg_value>3</arg_value>"
TAGS = (
    "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>"
)
CALLS = {
    "cogito": DEEPSEEK.format('function<｜tool▁sep｜>weather\n```json\n{"city":"Oslo","days":3}\n```'),
    "cohere": '<|START_ACTION|>[\n\n    {"tool_call_id": "0", "tool_name": "weather", '
    '"parameters": {"city": "Oslo", "days": 3}}\n\n]<|END_ACTION|>',
    "deepseek": DEEPSEEK.format('weather<｜tool▁sep｜>{"city":"Oslo","days":3}'),
    "functiongemma": "<start_function_call>call:weather{city:<escape>Oslo<escape>,days:3}<end_function_call>",
    "gemma4": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>',
    "glm|poolside": f"<tool_call>weather{PAIRS}</tool_call>",
    "harmony": ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo", "days": 3}',
    "laguna": "<tool_call>weather\n" + re.sub(r"(</\w+>)", "\\1\n", PAIRS) + "</tool_call>",
    "lfm2": '<|tool_call_start|>[weather(city="Oslo",days=3)]<|tool_call_end|>',
    "qwen3-vl|olmo.*think": '<tool_call>\n{"name": "weather", '
    '"arguments": {"city": "Oslo", "days": 3}}\n</tool_call>',
    "olmo": '<function_calls>weather(city="Oslo", days=3)</function_calls>',
    "nemotron|qwen|ornith": f"<tool_call>\n{TAGS}\n</tool_call>",
}
THOUGHTS = {
    "gemma4": "<|channel>thought\nHm.<channel|>Yes.",
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
    "cohere": "Hm.<|END_THINKING|><|START_TEXT|>Yes.<|END_TEXT|>",
    "lfm2-thinking|glm-ocr": "<think>Hm.</think>Yes.",
    "cogito|deepseek|glm|laguna|poolside|nemotron|.*think|qwen3\\.|ornith": "Hm.</think>Yes.",
}


def subject(renderer):
    return Subject(None, stored=template_for(renderer, ModelDetails(format="gguf")))


def entry(table, renderer):
    return next((text for names, text in table.items() if re.match(names, renderer)), None)


@pytest.mark.parametrize("renderer", RENDERERS)
def test_calls_are_written_and_read_in_the_familys_syntax(renderer):
    chat, call = subject(renderer), entry(CALLS, renderer)
    prompt = chat.prompt(*AGENT, tools=TOOLS)
    assert all(text in prompt for text in (call, "Be brief.", "Hi", "Rain", "The weather"))
    assert parse(chat.parsers(tools=TOOLS, think=False)(), call).calls == [("weather", ARGUMENTS)]


@pytest.mark.parametrize("renderer", [name for name in RENDERERS if entry(THOUGHTS, name)])
def test_thinking_is_told_from_the_answer(renderer):
    reply = parse(subject(renderer).parsers(think=True)(), entry(THOUGHTS, renderer))
    assert (reply.thinking, reply.text) == ("Hm.", "Yes.")


def test_a_gemma3_file_alone_chats_in_gemmas_syntax(tmp_path):
    model = describe("blob", [write_gguf(tmp_path / "blob", architecture="gemma3")])
    prompt = Subject(None, stored=model.template).prompt(*AGENT[:2], assistant("Hello."), user("Bye"))
    turns = ("user\nBe brief.\n\nHi", "model\nHello.", "user\nBye")
    assert (
        prompt
        == "".join(f"<start_of_turn>{turn}<end_of_turn>\n" for turn in turns) + "<start_of_turn>model\n"
    )


@pytest.mark.slow
def test_prompts_are_ollamas(tools, tmp_path):
    """Laguna and Nemotron follow their makers' templates instead, as later versions of Ollama do."""
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "Bye")]
    plain = [{"role": role, "content": text} for role, text in turns]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}]}
    agent = [*plain[:2], call, {"role": "tool", "content": "Rain", "tool_name": "weather"}]
    parsers = {"olmo3.1": "olmo3", "olmo3-32b-think": "olmo3-think", "deepseek3.1": "deepseek3"}
    parsers |= {"gemma4-small": "gemma4", "gemma4-large": "gemma4"}
    unknown = "laguna|nemotron|cohere|harmony|poolside|qwen3.8|ornith"
    with contextlib.closing(Ollama(tools("ollama"), tmp_path / "ollama")) as ollama:
        ollama.create("base", tiny.write_model(tmp_path / "base.gguf"))
        for renderer in (name for name in RENDERERS if not re.match(unknown, name)):
            made = {"from": "base", "renderer": renderer, "parser": parsers.get(renderer, renderer)}
            ollama.http.post("/api/create", json={"model": "m", **made}).raise_for_status()
            can = ollama.http.post("/api/show", json={"model": "m"}).json()["capabilities"]
            think = "thinking" in can or None
            cases = [
                (plain[1:2], AGENT[1:2], ()),
                (plain, (*AGENT[:2], assistant("Hello."), user("Bye")), ()),
            ]
            for theirs, ours, offered in cases + [(agent, AGENT, TOOLS)] * ("tools" in can):
                body = {"model": "m", "messages": theirs, "think": think, "_debug_render_only": True}
                body["tools"] = [{"type": "function", "function": FUNCTION} for _ in offered]
                expected = ollama.http.post("/api/chat", json=body).json()["_debug_info"]["rendered_template"]
                prompt = subject(renderer).prompt(*ours, tools=offered, think=think)
                assert prompt.removeprefix("<s>") == re.sub(r"^<(bos|\|startoftext\|)>", "", expected)
