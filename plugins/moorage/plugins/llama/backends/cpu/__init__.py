"""The host's processors and RAM, as far as this process may use them."""

import sys
from pathlib import Path

from moorage.sdk import CPU, Backend, Config, Discovery, FilePath, Manifest, Settings, hookimpl


class CpuSettings(Settings, frozen=True, kw_only=True):
    root: FilePath = "/"
    """Where proc/ and sys/ are found."""


manifest = Manifest(settings=CpuSettings)


@hookimpl
def moorage_discover_devices(config: Config) -> Discovery:
    from moorage.plugins.llama.backends.cpu import device

    root = Path(config.plugin_settings("cpu", CpuSettings).root)
    found = device.on_linux(root) if sys.platform == "linux" else device.elsewhere()
    return Discovery(devices=(found,), symptoms=device.SYMPTOMS, harmless=True)


@hookimpl
def moorage_find_backends() -> list[Backend]:
    return [Backend(name="cpu", engine="llama", kind="cpu", devices=(CPU,))]
