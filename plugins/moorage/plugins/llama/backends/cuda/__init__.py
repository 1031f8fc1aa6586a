"""NVIDIA cards, through the driver's own libraries."""

from collections.abc import Sequence
from pathlib import Path

from moorage.sdk import Backend, Config, Device, Discovery, FilePath, Manifest, Settings, hookimpl


class CudaSettings(Settings, frozen=True, kw_only=True):
    root: FilePath = "/"
    """Where sys/ and proc/ are found, as in a container with the host's mounted elsewhere."""


manifest = Manifest(settings=CudaSettings)


@hookimpl
def moorage_discover_devices(config: Config) -> Discovery | None:
    from moorage.plugins.llama.backends.cuda.discovery import discover

    root = Path(config.plugin_settings("cuda", CudaSettings).root)
    # Half the probe's time, so that a card that hangs is given up before the probe is.
    return discover(root, seconds=config.backends.probe_timeout / 2)


@hookimpl
def moorage_find_backends(config: Config, devices: Sequence[Device]) -> list[Backend]:
    from moorage.plugins.llama.backends.cuda.builds import with_refusals
    from moorage.sdk.backends import find_backends

    cards = [device for device in devices if device.id.startswith("cuda:")]
    return [with_refusals(backend, cards) for backend in find_backends(config, "cuda", cards)]
