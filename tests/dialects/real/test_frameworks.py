"""Other people's programs, unchanged, against a real server."""

import json
import os
import subprocess
import sys
from typing import Literal

import pytest
from pydantic import BaseModel

QUESTION = "What is the capital of France?"


class Place(BaseModel):
    """A place to visit."""

    city: Literal["Zürich", "Oslo"]


def field_warnings(http):
    recent = http.get("/moorage/status").json()["warnings"]
    return {
        (warning["message"], warning["count"]) for warning in recent if warning["code"].endswith("_field")
    }


@pytest.fixture(autouse=True)
def no_field_earns_a_warning(http):
    before = field_warnings(http)
    yield
    assert field_warnings(http) == before


def test_langchain_over_ollamas_api(url):
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    model = ChatOllama(model="smol", base_url=url, num_predict=16, validate_model_on_init=True)
    assert "Paris" in "".join(chunk.content for chunk in model.stream(QUESTION))
    assert isinstance(model.with_structured_output(Place).invoke("Name a city."), Place)
    assert len(OllamaEmbeddings(model="minilm", base_url=url).embed_query(QUESTION)) == 384


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain_over_openais_api(url, responses):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    settings = {"base_url": f"{url}/v1", "api_key": "none"}
    model = ChatOpenAI(model="smol", use_responses_api=responses, **settings)
    asked = model.bind_tools([Place], tool_choice="Place", strict=True, parallel_tool_calls=False).invoke(
        "Hello"
    )
    (call,) = asked.tool_calls
    Place(**call["args"])
    assert model.invoke(["Hello", asked, ToolMessage("Rain", tool_call_id=call["id"])], max_tokens=4).text
    embedder = OpenAIEmbeddings(model="minilm", check_embedding_ctx_length=False, **settings)
    assert len(embedder.embed_query(QUESTION)) == 384


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
async def test_pydantic_ai(url, kind):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(openai, kind)("smol", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    agent = Agent(model, output_type=Place, model_settings={"parallel_tool_calls": False})
    assert isinstance((await agent.run("Name a city.")).output, Place)
    async with Agent(model).run_stream(QUESTION, model_settings={"max_tokens": 16}) as streamed:
        assert "Paris" in await streamed.get_output()


def run(*command, **variables):
    done = subprocess.run(
        command,
        env=os.environ | variables,
        input="",
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_llm_command_line(url, tmp_path):
    model = {"model_id": "local", "model_name": "smol", "api_base": f"{url}/v1"}
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps([model]))
    asked = ("-m", "local", "-o", "max_tokens", "8", QUESTION)
    assert "Paris" in run(sys.executable, "-m", "llm", *asked, LLM_USER_PATH=str(tmp_path))


def test_ollamas_own_command_line(url, tools, tmp_path):
    def ollama(*arguments):
        return run(tools("ollama"), *arguments, OLLAMA_HOST=url, HOME=str(tmp_path))

    assert "smol" in ollama("list")
    assert "134.52M" in ollama("show", "smol")
    assert "Paris" in ollama("run", "smol", QUESTION)
    assert len(json.loads(ollama("run", "minilm", QUESTION))) == 384
    (row,) = [line for line in ollama("ps").splitlines() if line.startswith("smol")]
    assert "100% CPU" in row
    assert "Forever" in row
    ollama("stop", "minilm")
    assert "minilm" not in ollama("ps")
