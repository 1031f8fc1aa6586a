"""The replies in llama.cpp's and Ollama's tests of their parsers, read as they read them."""

import os
from functools import cache
from pathlib import Path

import pytest

from moorage.plugins.chat.replies.parser import Parser
from moorage.sdk import JsonFormat
from tests.chat.peer_replies import llama_cpp_samples, ollama_samples
from tests.chat.stand_ins import TEMPLATES
from tests.chat.support import Reply, Subject, as_shown, parse
from tests.chat.test_real_templates import NOT_FOR_CHAT

# A file of Ollama's tests, the template of its family, and what surrounds the bare calls in it.
OLLAMA_FILES = [
    ("cogito", "llama-cpp-deepseek-r1"),
    ("cohere", "Cohere2MoE"),
    ("deepseek3", "deepseek-ai-DeepSeek-V3.1"),
    ("functiongemma", "functiongemma"),
    ("gemma4", "google-gemma-4-31B-it"),
    ("glimmer", "muse-glimmer"),
    ("glm46", "GLM-4.6", "<tool_call>{}</tool_call>"),
    ("glm47", "GLM-4.7-Flash"),
    ("laguna", "poolside-Laguna-XS.2"),
    ("lfm2", "LFM2.5-8B-A1B"),
    ("ministral", "mistralai-Ministral-3-14B-Reasoning-2512"),
    ("nemotron3nano", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    ("olmo3", "olmo-3"),
    ("olmo3_think", "Qwen3.5-4B"),
    ("qwen3coder", "Qwen3-Coder", "<tool_call>{}</tool_call>"),
    ("qwen3vl_nonthinking", "Qwen-Qwen2.5-7B-Instruct", "<tool_call>{}</tool_call>"),
    ("qwen3vl_thinking", "Qwen-Qwen3-0.6B", "<tool_call>{}</tool_call>"),
    ("qwen35", "Qwen3.5-4B"),
    ("qwen3", "Qwen-Qwen3-0.6B"),
    (
        "../../tools/tools",
        {
            "qwen": "Qwen-Qwen2.5-7B-Instruct",
            "deepseek": "llama-cpp-deepseek-r1",
            "mistral": "mistralai-Mistral-Nemo-Instruct-2407",
            "json": "meta-llama-Llama-3.1-8B-Instruct",
            "list": "google-gemma-2-2b-it",
        },
    ),
]
# Why Moorage reads some samples otherwise, and their ids.
LLAMA_CPP_DIFFERS = {
    "The peer leaves a tag in its output.": "33ecbdc1 1a816a07 18a31141 6b5b46d3 de587a41 e568c0c4",
    "A format's grammar allows no code block or tag around the JSON.": "f7c06b8d 61af4456 75724145 9d8286c7",
    "The value may be a string or an object, and it is written as an object.": "dc1d5297",
    "They are transcripts of audio, which Moorage does not take.": "d9c84f87 0422ca17",
    "A call of a tool that was not offered comes back as text, with a warning.": "12bb71b1 c95fc5dd",
    "The expected message is built in code that is not followed.": "6cbfc5f6",
}
OLLAMA_DIFFERS = {
    "The peer leaves a tag in its output.": "3dce9b57 d8344d0f 0ec74b9b",
    "The peer drops thinking that was not asked for.": "7bc7914a a11084c5 11876a95 e396a327",
    "The peer drops a repeated call, or text that is not a whole call.": (
        "e58c5eaa 3fc9b5e3 3f7fbe1e 9ef553f4 58dd467a c66e5d5b 4e4b6913 5ceb8775"
    ),
    "The tools are set up in code that is not followed.": (
        "d873d055 e315e292 208fb96f 1a6bdcb9 e60c39e4 cd8c3cb4 1ef98206"
    ),
    "The sample assumes another prompt, or other tags, than the family's template writes.": (
        "ebba60b2 645ffbaf 0bee0bea 23c66eb7 00533130 d610acf8"
    ),
    "The grammar allows only the name of a tool, and no stray brace.": "9d5e4b01 620832bb",
    "What looks like a call amid other text may be an example, so it is not run.": (
        "4f57abc8 0ab9b5bd a3c885a1 b6ef17b9 ad0c9410"
    ),
}


def differences(samples, templates):
    """The samples that Moorage reads otherwise, by id. White space around the text does not count."""
    subjects = cache(
        lambda name, controls: Subject(TEMPLATES.get(name) or templates[name], controls=controls)
    )
    found = {}
    for sample in (one for one in samples if one.template not in NOT_FOR_CHAT):
        subject = subjects(sample.template, sample.controls)
        reply_format = sample.schema and JsonFormat(sample.schema)
        rendered = subject.render(tools=sample.tools, think=sample.think, reply_format=reply_format)
        reply = as_shown(subject, rendered, sample.reply)
        got = Reply(text=reply)
        if rendered.parser:
            got = parse(Parser(rendered.parser.read), reply)
            assert got == parse(Parser(rendered.parser.read), *reply), sample
        wanted = sample.text.strip(), sample.thinking.strip(), sample.calls
        if (got.text.strip(), got.thinking, got.calls) != wanted:
            found[sample.id] = sample.template, sample.reply, wanted, got
    return found


def check(found, explained):
    known = {one for ids in explained.values() for one in ids.split()}
    assert {one: difference for one, difference in found.items() if one not in known} == {}
    return known - found.keys()


def test_the_replies_in_llama_cpps_tests_are_read_alike(engine_source, templates):
    samples = llama_cpp_samples(engine_source)
    assert len(samples) > 300
    assert not check(differences(samples, templates), LLAMA_CPP_DIFFERS)


def test_the_replies_in_ollamas_tests_are_read_alike(templates):
    checkout = os.environ.get("OLLAMA_SOURCE") or pytest.skip("set OLLAMA_SOURCE to a checkout of Ollama")
    folder = Path(checkout, "model/parsers")
    samples = [
        one for name, *rest in OLLAMA_FILES for one in ollama_samples(folder / f"{name}_test.go", *rest)
    ]
    assert len(samples) > 250
    check(differences(samples, templates), OLLAMA_DIFFERS)
