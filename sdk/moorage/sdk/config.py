"""How the config file spells quantities, and the settings that every model source obeys."""

import os
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from moorage.core.config.quantities import QuantityError, parse_count, parse_seconds
from moorage.sdk import Bytes, Config, FilePath, Seconds, Settings

__all__ = ["QuantityError", "StoreSettings", "parse_count", "parse_seconds"]

_SERVICE_STORES = (
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
)


class StoreSettings(Settings, frozen=True, kw_only=True):
    """Where models are found, and how they are downloaded: the `[plugins.library]` table."""

    store: FilePath | None = None
    """The folder that holds pulled and created models. Unset: `models` in Moorage's home."""
    folders: tuple[FilePath, ...] = ()
    """Folders whose GGUF files are served where they are."""
    ollama_stores: tuple[FilePath, ...] | None = None
    """Unset: `OLLAMA_MODELS`, or else Ollama's usual places."""
    rate_limit: Bytes = 0
    """Bytes a second, for all of a process's downloads together; 0 for no limit."""
    connections: Annotated[int, Meta(ge=1, le=32)] = 4
    retries: Annotated[int, Meta(ge=0, le=100)] = 5
    stall_timeout: Seconds = 60
    use_converter: bool = True
    """Whether llama.cpp's converter may be installed and run, for what the built-in one cannot import."""
    converter_python: FilePath | None = None
    """A Python that has the converter's packages, so that none is installed."""
    torch_index: str | None = None
    """A second package index, with torch for the CPU; empty for none. Unset: the one the engine names."""

    @classmethod
    def of(cls, config: Config) -> "StoreSettings":
        return config.plugin_settings("library", cls)

    def foreign_stores(self) -> list[Path]:
        if self.ollama_stores is not None:
            return [Path(folder) for folder in self.ollama_stores]
        if named := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
            return [Path(named).expanduser().absolute()]
        return [Path.home() / ".ollama" / "models", *map(Path, _SERVICE_STORES)]
