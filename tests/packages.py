"""Builds and installs packages for one test."""

import subprocess
import sys


def install_package(source, target):
    """Returns the environment in which it is installed."""
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-cache", "--python", sys.executable]
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", *options, "--target", target, source], check=True
    )
    return {"PYTHONPATH": str(target)}


def python_with(*packages):
    """A command that runs Python with these packages, which stay out of Moorage's environment."""
    wanted = [f"--with={package}" for package in packages]
    return [sys.executable, "-m", "uv", "run", "--quiet", "--isolated", "--no-project", *wanted, "python"]
