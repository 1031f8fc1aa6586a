"""Offers to install a backend, to a person at a terminal whose GPU is idle for want of one."""

import asyncio
import os
import sys

from moorage.sdk import Host
from moorage.sdk.terminal import agrees


async def offer_backend(host: Host) -> None:
    """Whatever the answer, and however the command ends, the model then runs where it can."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()) or host.config.defaults.placement == "cpu":
        return
    commands: dict[tuple[str, ...], list[str]] = {}
    for device in (await host.inventory()).devices:
        wants_backend = not device.usable and any(p.code == "backend_missing" for p in device.problems)
        if wants_backend and device.setup_command:
            commands.setdefault(device.setup_command, []).append(f"{device.id} ({device.name})")
    for arguments, cards in commands.items():
        question = (
            f"No backend drives {', '.join(cards)}. Run `moorage {' '.join(arguments)}` to download one?"
        )
        if agrees(question):
            environment = os.environ | ({"MOORAGE_CONFIG": host.config.path} if host.config.path else {})
            program = (sys.executable, "-P", "-m", "moorage.core.cli", *arguments)
            process = await asyncio.create_subprocess_exec(*program, env=environment, stdout=sys.stderr)
            await process.wait()
