"""AMD cards, from the kernel's KFD topology. Discovery loads no driver."""

import os
from collections.abc import Sequence
from pathlib import Path

from moorage.sdk import Backend, Config, Device, Discovery, FilePath, Manifest, Settings, hookimpl


class RocmSettings(Settings, frozen=True, kw_only=True):
    root: FilePath = "/"
    """Where sys/ and dev/ are found, as in a container with the host's mounted elsewhere."""


manifest = Manifest(settings=RocmSettings)


@hookimpl
def moorage_discover_devices(config: Config) -> Discovery | None:
    from moorage.plugins.llama.backends.rocm.discovery import discover

    return discover(Path(config.plugin_settings("rocm", RocmSettings).root), os.environ)


@hookimpl
def moorage_find_backends(config: Config, devices: Sequence[Device]) -> list[Backend]:
    from moorage.plugins.llama.backends.rocm.builds import with_refusals
    from moorage.sdk.backends import find_backends

    cards = [device for device in devices if device.id.startswith("rocm:")]
    return [with_refusals(backend, cards, os.environ) for backend in find_backends(config, "rocm", cards)]
