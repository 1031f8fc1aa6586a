"""Builds and installs a package for one test."""

import subprocess
import sys


def install_package(source, target):
    """Returns the environment in which it is installed."""
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-cache", "--python", sys.executable]
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", *options, "--target", target, source], check=True
    )
    return {"PYTHONPATH": str(target)}
