from contextlib import ExitStack, closing

import pytest

from tests.engine import loading, tiny


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("engine") / "tiny.gguf")


@pytest.fixture
def load():
    """As `loading.load`, but the test's end frees the model."""
    with ExitStack() as held:
        yield lambda path, **options: held.enter_context(closing(loading.load(path, **options)))
