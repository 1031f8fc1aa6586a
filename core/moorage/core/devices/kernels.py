"""Asks the engines that work on the CPU which kernels they would use there."""

from msgspec import structs

from moorage.core.devices.probes import run_probe
from moorage.core.errors import MoorageError, Problem
from moorage.core.process.child import with_log_tail
from moorage.core.process.context import ChildContext
from moorage.core.types.hardware import CPU, Backend, Inventory, Kernel
from moorage.core.types.models import Progress
from moorage.core.types.settings import Config

_TIMEOUTS = 20  # each kernel may have to be compiled, proved and timed


async def with_kernels(config: Config, inventory: Inventory) -> Inventory:
    proved = {name for device in inventory.devices if device.id == CPU for name in device.backends}
    for backend in (each for each in inventory.backends if each.kind == "cpu" and each.name in proved):
        try:
            kernels = await run_probe(
                config, _survey, backend, lambda _: _TIMEOUTS * config.backends.probe_timeout
            )
            inventory = structs.replace(inventory, kernels=(*inventory.kernels, *kernels))
        except MoorageError as error:
            message = f'The kernels of backend "{backend.name}" could not be listed. {with_log_tail(error)}'
            remedy = 'Set kernels = "engine" under [defaults], and report this.'
            inventory = inventory.including([Problem(code="kernel_failed", message=message, remedy=remedy)])
    return inventory


def _survey(child: ChildContext, backend: Backend) -> list[Kernel]:
    child.report(Progress(status="proving its kernels"))
    return list(child.open_engine(backend).kernels(child.config.defaults))
