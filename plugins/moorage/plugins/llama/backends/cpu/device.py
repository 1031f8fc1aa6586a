"""Describes the CPU as a device."""

import platform
from pathlib import Path

from moorage.plugins.llama.backends.cpu import memory, portable, processors
from moorage.plugins.llama.backends.wheels import WHEELS, command_for
from moorage.sdk import CPU, Device, Symptom, format_bytes
from moorage.sdk.backends import linked_kinds
from moorage.sdk.packages import reinstall_command

SYMPTOMS = (
    Symptom(
        text="Illegal instruction",
        code="architecture_unsupported",
        meaning="it was built for instructions that this processor lacks",
    ),
)


def on_linux(root: Path) -> Device:
    name, features = processors.identify(root)
    threads, why = processors.threads(root)
    room = memory.measure(root)
    details = {"threads": f"{threads} ({why})", "instructions": " ".join(features).upper()}
    if room.limited:
        details["memory"] = f"limited to {format_bytes(room.total)} by the control group"
    return Device(
        id=CPU,
        name=name or platform.machine(),
        kind="cpu",
        total_bytes=room.total,
        free_bytes=room.free,
        architecture=platform.machine(),
        threads=threads,
        features=features,
        details={key: value for key, value in details.items() if value},
        setup=_setup(),
    )


def elsewhere() -> Device:
    total, free = portable.memory()
    return Device(
        id=CPU,
        name=platform.processor() or platform.machine(),
        kind="cpu",
        total_bytes=total,
        free_bytes=free,
        architecture=platform.machine(),
        threads=portable.cores(),
        setup=_setup(),
    )


def _setup() -> str:
    """A new engine loses a GPU backend that was linked into the old one, so that is put back as a module."""
    remedy = f"Compile the engine on this machine, with a recent compiler: `{reinstall_command()}`."
    for kind in sorted(linked_kinds().keys() & {wheel.kind for wheel in WHEELS}):
        remedy += f" That engine has no {kind} built in, so then run {command_for(kind)}."
    return remedy
