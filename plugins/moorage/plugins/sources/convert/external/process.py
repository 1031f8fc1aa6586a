"""Runs a program for as long as its caller waits."""

import asyncio
import contextlib
import os
from asyncio.subprocess import PIPE, STDOUT
from collections.abc import Mapping, Sequence

_KEPT_BYTES = 4096


async def run(command: Sequence[str], variables: Mapping[str, str]) -> str:
    """Give its last words if it fails, and "" if not. Its input stays open until this process ends."""
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, env={**os.environ, **variables}
        )
    except OSError as error:
        return f"{command[0]} cannot be run: {error.strerror}"
    assert process.stdout
    tail = b""
    try:
        while chunk := await process.stdout.read(_KEPT_BYTES):
            tail = (tail + chunk)[-_KEPT_BYTES:]
        status = await process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    lines = (
        [line for line in tail.decode(errors="replace").splitlines() if line.strip()] if status > 0 else []
    )
    return (lines or [f"it ended with status {status}"])[-1].strip()[:300].rstrip(".") if status else ""
