"""A real server with a model that was trained on tools and JSON."""

import pytest

from moorage.sdk.testing import LiveServer
from tests.dialects import clients

THINKER = (
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
    "<|end_of_text|>\\n{% endfor %}"
    "<|start_of_role|>assistant<|end_of_role|><think>"
)


@pytest.fixture(scope="module")
def server(granite, tmp_path_factory):
    """`stepwise` has no fast-forward, and `thinker` has a template that opens the thinking."""
    config = f"""
        [defaults]
        threads = 1
        context = 2048
        options = {{ temperature = 0 }}

        [models.granite]
        source = '{granite}'

        [models.stepwise]
        source = '{granite}'
        fast_forward = false

        [models.thinker]
        source = '{granite}'
        template = "{THINKER}"
    """
    with LiveServer(config, tmp_path_factory.mktemp("home")) as live:
        yield live


@pytest.fixture(scope="module")
def openai_api(server):
    return clients.openai_client(server.url)


@pytest.fixture(scope="module")
def anthropic_api(server):
    return clients.anthropic_client(server.url)


@pytest.fixture(scope="module")
def ollama_api(server):
    return clients.ollama_client(server.url)
