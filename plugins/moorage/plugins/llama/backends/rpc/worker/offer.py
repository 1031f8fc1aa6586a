"""Decides which of this machine's devices a worker offers, and with which backend."""

from collections.abc import Sequence

from msgspec import Struct

from moorage.plugins.llama.backends.combining import combine
from moorage.sdk import CPU, Backend, Config, Device, Inventory, MoorageError, Problem, log
from moorage.sdk.backends import ENGINE, environment_for, find_backends


class Offer(Struct, frozen=True, kw_only=True):
    devices: tuple[Device, ...]
    driver: str
    """The name of the backend that validated on all of them."""
    backend: Backend
    """That backend, joined to the one that speaks RPC."""
    environment: dict[str, str]
    threads: int


def choose_offer(config: Config, inventory: Inventory, named: Sequence[str], threads: int | None) -> Offer:
    """Offer the devices named; or else the GPUs, as many as one backend can drive; or else the CPU."""
    rpc = _rpc_backend(config)
    wanted = _named(inventory, named) if named else _best(inventory)

    def driven_by(backend: Backend) -> list[Device]:
        return [device for device in wanted if backend.name in device.backends]

    candidates = [b for b in inventory.backends if b.engine == ENGINE and driven_by(b)]
    if not candidates:
        raise _refusal("No device of this machine passed validation.", inventory.all_problems())
    driver = max(candidates, key=lambda backend: sum(device.total_bytes for device in driven_by(backend)))
    devices = driven_by(driver)
    if named and len(devices) < len(wanted):
        raise MoorageError(
            f"No one backend validated on all of {', '.join(device.id for device in wanted)}.",
            "Run a worker for each, on ports of their own.",
        )
    if not named:
        _explain_the_rest(inventory, devices)
    return Offer(
        devices=tuple(devices),
        driver=driver.name,
        backend=rpc if driver.kind == "cpu" else combine(driver, rpc),
        environment=environment_for(devices, inventory.devices),
        threads=threads or max(1, *(device.threads for device in inventory.devices)),
    )


def _rpc_backend(config: Config) -> Backend:
    found = find_backends(config, "rpc", ())
    if not found:
        raise MoorageError("A worker needs the rpc backend.", "Run `moorage backend build rpc`.")
    sound = next((backend for backend in found if not backend.problems), None)
    if sound is None:
        raise _refusal("The rpc backend cannot be used.", found[0].problems)
    return sound


def _best(inventory: Inventory) -> list[Device]:
    for kind in ("discrete", "integrated", "cpu"):
        if devices := [device for device in inventory.devices if device.usable and device.kind == kind]:
            return devices
    return []


def _named(inventory: Inventory, names: Sequence[str]) -> list[Device]:
    chosen = {}
    for name in (word.strip().lower() for text in names for word in text.split(",")):
        device = next((d for d in inventory.devices if name in (d.id, (d.uuid or d.id).lower())), None)
        if device is None:
            known = ", ".join(device.id for device in inventory.devices)
            raise MoorageError(f'This machine has no device "{name}".', f"It has: {known}.")
        if not device.usable:
            raise _refusal(f"{device.id} ({device.name}) cannot be used.", device.problems)
        chosen[device.id] = device
    return list(chosen.values())


def _explain_the_rest(inventory: Inventory, offered: Sequence[Device]) -> None:
    for problem in inventory.all_problems():
        if problem.severity == "fault":
            log.warning(problem.code, message=problem.message, remedy=problem.remedy)
    for device in inventory.devices:
        if device.usable and device.id != CPU and device not in offered:
            remedy = f"Offer it with a worker of its own: `moorage worker --device {device.id}`."
            log.warning("device_not_offered", device=device.id, remedy=remedy)


def _refusal(cause: str, problems: Sequence[Problem]) -> MoorageError:
    return MoorageError(
        " ".join([cause, *(problem.message for problem in problems)]),
        " ".join(problem.remedy for problem in problems) or "Run `moorage doctor`.",
    )
