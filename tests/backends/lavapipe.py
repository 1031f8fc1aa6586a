"""Mesa's software Vulkan driver, from the toolkit that VULKAN_SDK names or else from the system."""

import os
from pathlib import Path

import pytest


def lavapipe_environment():
    """Variables that make lavapipe the only Vulkan device. Skips the test if there is none."""
    root = Path(os.environ.get("VULKAN_SDK", "/usr"))
    driver = next(root.glob("share/vulkan/icd.d/lvp_icd*.json"), None)
    if driver is None:
        pytest.skip("needs Mesa's lavapipe, on the system or under VULKAN_SDK")
    environment = {"VK_DRIVER_FILES": str(driver), "VK_ICD_FILENAMES": str(driver)}
    environment["GGML_VK_DISABLE_COOPMAT"] = "1"  # Mesa 26.2 fails validation with them
    return environment | ({"LD_LIBRARY_PATH": str(root / "lib")} if "VULKAN_SDK" in os.environ else {})
