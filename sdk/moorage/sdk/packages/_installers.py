"""The only code that runs pip or uv."""

import asyncio
import os
import shutil
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeVar

from moorage.sdk import MoorageError
from moorage.sdk.backends import ENGINE_PACKAGE, engine_version
from moorage.sdk.terminal import shell_command

_T = TypeVar("_T")


class Installer(NamedTuple):
    name: str
    program: tuple[str, ...]

    def command(self, verb: str, *options: str) -> list[str]:
        """A command that acts for the Python that Moorage runs in."""
        python = ("--python", sys.executable) if self.name == "uv" else ()
        return [*self.program, verb, *python, *options]

    async def run(self, verb: str, *options: str, stdin: str = "", **variables: str) -> str:
        """Its output. A failure is raised with its last words as the cause, and cancelling kills it."""
        pipe, environment = asyncio.subprocess.PIPE, os.environ | {"PIP_NO_INPUT": "1"} | variables
        process = await asyncio.create_subprocess_exec(
            *self.command(verb, "--quiet", *options), stdin=pipe, stdout=pipe, stderr=pipe, env=environment
        )
        try:
            output, errors = await process.communicate(stdin.encode())
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if process.returncode:
            last_words = " ".join(errors.decode(errors="replace").split())[-300:]
            raise MoorageError(last_words or f"it ended with status {process.returncode}")
        return output.decode()

    async def lock(self, requirement: str, *options: str) -> str:
        """The `pylock.toml` that says where its archives are. Only uv writes one, and it has no passwords."""
        return await self.run("compile", "-", "--format", "pylock.toml", *options, stdin=requirement)


def installers() -> list[Installer]:
    """Those that are here. The one that brought the engine is first: its settings name the user's index."""
    found, preferred = [], ""
    if uv := os.environ.get("UV") or shutil.which("uv"):  # `uv run` names itself, and need not be on the path
        found.append(Installer("uv", (uv, "pip")))
    if find_spec("pip"):
        found.append(Installer("pip", (sys.executable, "-m", "pip")))
    elif pip := shutil.which("pip"):
        found.append(Installer("pip", (pip, "--python", sys.executable)))
    with suppress(metadata.PackageNotFoundError):
        preferred = (metadata.distribution(ENGINE_PACKAGE).read_text("INSTALLER") or "").strip()
    return sorted(found, key=lambda installer: installer.name != preferred)


async def with_any_installer(attempt: Callable[[Installer], Awaitable[_T]], failure: str, remedy: str) -> _T:
    """The result of the first `attempt` that succeeds. Otherwise the error gives each installer's reason."""
    reasons = []
    for installer in installers():
        try:
            return await attempt(installer)
        except (MoorageError, OSError) as error:
            reason = error.cause if isinstance(error, MoorageError) else str(error) or "it took too long"
            reasons.append(f"{installer.name}: {reason.rstrip('.')}")
    raise MoorageError(f"{failure} ({'; '.join(reasons) or 'there is no pip and no uv'}).", remedy)


async def install_packages(
    requirements: Sequence[str], scratch: Path, remedy: str, extra_index: str = ""
) -> Path:
    """Install wheels into a new folder within `scratch`, and return it. A failure is raised with `remedy`."""

    async def attempt(installer: Installer) -> Path:
        target = scratch / installer.name
        options = ["--only-binary", ":all:", "--target", str(target)]
        options += ["--extra-index-url", extra_index] if extra_index else []
        if installer.name == "pip":
            options += ["--no-compile"]
        elif extra_index:
            options += ["--index-strategy", "unsafe-best-match"]  # as pip does
        await installer.run("install", *options, *requirements, TMPDIR=str(scratch))
        return target

    return await with_any_installer(attempt, f"{', '.join(requirements)} could not be installed", remedy)


def reinstall_command() -> str:
    """The shell command that compiles the engine for this machine, in place of the installed one."""
    requirement = ENGINE_PACKAGE
    with suppress(MoorageError):
        requirement += f"=={engine_version()}"
    installer = next(iter(installers()), Installer("uv", ("uv", "pip")))
    options = ("--force-reinstall", "--no-deps", "--no-cache-dir", "--no-binary", ENGINE_PACKAGE)
    return shell_command(*installer.command("install", *options, requirement))
