"""The tables of fields in the docs say exactly what the code does."""

import re
from pathlib import Path

import pytest
from msgspec import inspect

from moorage.plugins.apis.anthropic.wire import MessagesBody
from moorage.plugins.apis.llama_server import wire as llama_server
from moorage.plugins.apis.ollama import wire as ollama
from moorage.plugins.apis.ollama.environment import ELSEWHERE, NO_EQUIVALENT, VARIABLES
from moorage.plugins.apis.openai.chat_wire import ChatBody
from moorage.plugins.apis.openai.cohere_rerank import CohereRerankBody
from moorage.plugins.apis.openai.completions import CompletionsBody
from moorage.plugins.apis.openai.embeddings import EmbeddingsBody
from moorage.plugins.apis.openai.rerank import RerankBody
from moorage.plugins.apis.openai.responses.wire import ResponsesBody

DOCS = Path(__file__).parents[2] / "docs"
LEVELS = {"harmless": "accepted", "ignored": "warning", "refused": "400"}
LOADING = "Fields of generate, chat, embed and embeddings"
GENERATING = "Fields of generate and chat"
SAMPLING = "Fields of chat completions, completions and responses"
COMPLETING = "Fields of completion and infill"
CONVERSING = "Fields of chat completions and responses"


def documented(page, headings):
    sections = dict(part.split("\n", 1) for part in (DOCS / page).read_text("utf-8").split("\n### "))
    rows = (
        row for heading in headings for row in re.findall(r"^\| (`.+?) \| (\w+) \|", sections[heading], re.M)
    )
    return {name: level for names, level in rows for name in re.findall(r"`(\w+)`", names)}


def supported(body):
    def level(field):
        marks = getattr(field.type, "extra", None) or {}
        return next((level for mark, level in LEVELS.items() if mark in marks), "yes")

    return {field.encode_name: level(field) for field in inspect.type_info(body).fields}


@pytest.mark.parametrize(
    ("body", "page", "headings"),
    [
        (ollama.GenerateBody, "api.md", [LOADING, GENERATING, "POST /api/generate"]),
        (ollama.ChatBody, "api.md", [LOADING, GENERATING, "POST /api/chat"]),
        (ollama.EmbedBody, "api.md", [LOADING, "POST /api/embed"]),
        (ollama.EmbeddingsBody, "api.md", [LOADING, "POST /api/embeddings"]),
        (ollama.ShowBody, "api.md", ["POST /api/show"]),
        (ollama.WireOptions, "api.md", ["Options"]),
        (ChatBody, "api.md", [SAMPLING, CONVERSING, "POST /v1/chat/completions"]),
        (CompletionsBody, "api.md", [SAMPLING, "POST /v1/completions"]),
        (ResponsesBody, "api.md", [SAMPLING, CONVERSING, "POST /v1/responses"]),
        (EmbeddingsBody, "api.md", ["POST /v1/embeddings"]),
        (RerankBody, "api.md", ["POST /v1/rerank"]),
        (CohereRerankBody, "api.md", ["POST /v2/rerank"]),
        (llama_server.CompletionBody, "api.md", [COMPLETING, "POST /completion"]),
        (llama_server.InfillBody, "api.md", [COMPLETING, "POST /infill"]),
        (llama_server.EmbeddingBody, "api.md", ["POST /embedding"]),
        (llama_server.TokenizeBody, "api.md", ["POST /tokenize"]),
        (MessagesBody, "api.md", ["POST /v1/messages"]),
    ],
)
def test_each_field_is_documented_with_its_level_of_support(body, page, headings):
    assert documented(page, headings) == supported(body)


def test_each_variable_is_documented_with_its_key():
    page = (DOCS / "migrating.md").read_text("utf-8")
    assert set(re.findall(r"`(OLLAMA_\w+)`", page)) == {*VARIABLES, *ELSEWHERE, *NO_EQUIVALENT}
    for variable, (table, key, _) in VARIABLES.items():
        assert f"| `{variable}` | `{table}.{key}` |" in page
