"""The pytest fixture for simulated GPUs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from moorage.sdk.testing.rig import Rig


@pytest.fixture
def rig(tmp_path: Path) -> "Rig":
    """A simulated machine with no cards, driver or backends yet."""
    if sys.platform != "linux":
        pytest.skip("simulated GPUs need Linux")
    from moorage.sdk.testing.rig import Rig

    return Rig(tmp_path / "rig")
