"""Lists the cards that the driver shows. No hardware is no problem; hardware with no working driver is."""

import os
from pathlib import Path

from msgspec import structs

from moorage.plugins.llama.backends.cuda import builds, errors, installation
from moorage.plugins.llama.backends.cuda.errors import DriverError
from moorage.plugins.llama.backends.cuda.memory import with_free_memory
from moorage.plugins.llama.backends.sysfs import graphics_cards
from moorage.sdk import Device, Discovery, Problem

_VENDOR = 0x10DE
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_STUB = 34
_PROHIBITED = 2


def discover(root: Path, seconds: float) -> Discovery | None:
    hardware = graphics_cards(root, _VENDOR)
    if failure := installation.load():
        return _without_driver(root, hardware, failure)
    library = installation.loaded_path()
    facts = {"driver": installation.kernel_version(root), "library": str(library or "")}
    facts = {name: value for name, value in facts.items() if value}
    try:
        devices, problems = _list_cards(facts, seconds)
    except DriverError as error:
        devices, problems = [], _start_problems(error, hardware, facts)
    unlisted = [address for address in hardware if address not in {device.pci for device in devices}]
    hidden = []
    if _VISIBLE in os.environ and (devices or not problems):
        hidden = unlisted
        problems += _hiding_problems(hidden, devices)
    elif unlisted and not problems:
        problems.append(_left_out(root, unlisted))
    if devices or problems:
        problems += installation.duplicates(root, library)
    return Discovery(
        devices=tuple(devices), problems=tuple(problems), hidden=tuple(hidden), symptoms=errors.SYMPTOMS
    )


def _list_cards(facts: dict[str, str], seconds: float) -> tuple[list[Device], list[Problem]]:
    from moorage.plugins.llama.backends.cuda import driver

    count, version = driver.count_cards(), driver.version()
    devices: dict[int, Device] = {}
    problems = []
    for ordinal in range(count):
        try:
            device = _describe(ordinal, {"CUDA": version, **facts})
        except DriverError as error:
            problems.append(error.problem(f"NVIDIA card {ordinal}"))
        else:
            sibling = next((other for other in devices.values() if other.pci == device.pci), None)
            devices[ordinal] = _as_spare_slice(device, sibling) if sibling else device
    return builds.advised(with_free_memory(devices, seconds), version), problems


def _describe(ordinal: int, facts: dict[str, str]) -> Device:
    from moorage.plugins.llama.backends.cuda import driver

    card = driver.describe(ordinal)
    problems = []
    if card.compute_mode == _PROHIBITED:
        problems.append(errors.prohibited(f"cuda:{ordinal} ({card.name})"))
    return Device(
        id=f"cuda:{ordinal}",
        name=card.name,
        kind="integrated" if card.integrated else "discrete",
        total_bytes=card.total_bytes,
        free_bytes=0,
        uuid=card.uuid,
        pci=card.pci,
        architecture=card.capability,
        bandwidth=card.bandwidth,
        visibility={_VISIBLE: card.uuid},
        details=facts,
        problems=tuple(problems),
    )


def _as_spare_slice(device: Device, sibling: Device) -> Device:
    """The engine knows cards by PCI address, which all the slices of one share."""
    problem = Problem(
        code="device_hidden",
        message=f"{device.id} is a slice of the same card as {sibling.id}, and one server can use only one.",
        remedy=f"To use it, start another server with {_VISIBLE}={device.uuid}.",
        severity="notice",
    )
    return structs.replace(device, wanted=False, problems=(problem,))


def _places(root: Path, addresses: list[str]) -> str:
    holders = {address: installation.holder(root, address) for address in addresses}
    return ", ".join(
        address if holder in ("", "nvidia") else f"{address} (held by {holder})"
        for address, holder in holders.items()
    )


def _left_out(root: Path, addresses: list[str]) -> Problem:
    """Only a notice: a container sees all the host's cards on the bus, and is often given just some."""
    return Problem(
        code="driver_unusable",
        message=f"There is NVIDIA hardware at {_places(root, addresses)} that the driver does not list.",
        remedy="None is needed if it is kept for another container or a virtual machine. Otherwise look for "
        "NVRM in `sudo dmesg`: it may have failed to start, or be too old for this driver.",
        severity="notice",
    )


def _without_driver(root: Path, hardware: list[str], failure: str) -> Discovery | None:
    if not hardware:
        return None
    problem = Problem(
        code="driver_unusable",
        message=f"There is NVIDIA hardware at {_places(root, hardware)}, but no driver: {failure}.",
        remedy=f"Install NVIDIA driver 525 or newer. {errors.CONTAINER}. "
        f"If it is not for Moorage, set `{_VISIBLE}=-1`.",
    )
    if os.environ.get(_VISIBLE) in ("", "-1"):  # the user wants none of it
        return Discovery(problems=tuple(_hiding_problems(hardware, [])), hidden=tuple(hardware))
    return Discovery(problems=(problem,))


def _start_problems(error: DriverError, hardware: list[str], facts: dict[str, str]) -> list[Problem]:
    if error.code == errors.NO_DEVICE and _VISIBLE in os.environ:
        return []  # the variable is reported instead
    if error.code == _STUB and not hardware:
        return []  # a toolkit on a machine that only builds
    words = {"driver": "The kernel module is version {}.", "library": "The library loaded is {}."}
    problem = error.problem("NVIDIA's driver", " ".join(words[name].format(facts[name]) for name in facts))
    if error.code == errors.NO_DEVICE and not hardware and "driver" not in facts:
        return [structs.replace(problem, severity="notice")]  # a library, but no sign of a card
    return [problem]


def _hiding_problems(hidden: list[str], devices: list[Device]) -> list[Problem]:
    if devices and not hidden:
        return []
    value = os.environ[_VISIBLE]
    cards = f"the NVIDIA hardware at {', '.join(hidden)}" if devices else "every NVIDIA card"
    mistaken = hidden and not devices and value not in ("", "-1")
    return [
        Problem(
            code="device_hidden",
            message=f'{_VISIBLE}="{value}" hides {cards}' + (", as it names none." if mistaken else "."),
            remedy="If that is not meant, unset it, or list the cards as `nvidia-smi -L` does, by UUID.",
            severity="fault" if mistaken else "notice",
        )
    ]
