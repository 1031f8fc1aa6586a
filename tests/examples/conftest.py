from pathlib import Path

import pytest

from tests.packages import install_package
from tests.release import history

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"


@pytest.fixture(params=["today", pytest.param("released", marks=pytest.mark.slow)])
def install_example(request, tmp_path):
    """For an example that the last release had too: it must run as it was then."""
    folder = EXAMPLES
    if request.param == "released":
        folder = history.extract(tmp_path, "examples/plugins") / "examples" / "plugins"
    return lambda name: install_package(folder / name, tmp_path / "site")
