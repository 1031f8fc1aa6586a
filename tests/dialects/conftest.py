"""Clients for whichever server the `url` fixture of a folder below gives."""

import httpx
import pytest

from tests.dialects import clients


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=300) as client:
        yield client


@pytest.fixture(scope="module")
def ollama_api(url):
    with clients.ollama_client(url) as client:
        yield client


@pytest.fixture(scope="module")
def openai_api(url):
    with clients.openai_client(url) as client:
        yield client


@pytest.fixture(scope="module")
def lax_openai_api(url):
    """For replies that fail the client's own types when OpenAI sends them too: base64, completion chunks."""
    with clients.openai_client(url, strict=False) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic_api(url):
    with clients.anthropic_client(url) as client:
        yield client
