from pathlib import Path

import pytest

from tests.packages import install_package

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"


@pytest.fixture
def install_example(tmp_path):
    return lambda name: install_package(EXAMPLES / name, tmp_path / "site")
