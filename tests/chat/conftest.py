from functools import cache

import pytest

from tests.chat.stand_ins import TEMPLATES
from tests.chat.support import Subject


@pytest.fixture(scope="session")
def templates(engine_source):
    """The chat templates that come with the engine's source, by name."""
    return {
        path.stem: path.read_text("utf-8") for path in (engine_source / "models/templates").glob("*.jinja")
    }


@pytest.fixture(scope="session")
def family(templates):
    """Gives the chat format of a model that has the named template."""
    return cache(lambda name: Subject(TEMPLATES.get(name) or templates[name]))
