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
]
LLAMA_CPP_DIFFERS = {}
OLLAMA_DIFFERS = {}


def differences(samples, templates):
    """The samples that Moorage reads otherwise, by id. White space around text and thinking does not count."""
    subjects = cache(
        lambda name, controls: Subject(TEMPLATES.get(name) or templates[name], controls=controls)
    )
    found = {}
    for sample in samples:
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
    assert len(samples) > 150
    check(differences(samples, templates), OLLAMA_DIFFERS)
