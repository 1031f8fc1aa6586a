"""The `[plugins.huggingface]` table. What it leaves unset follows Hugging Face's own variables."""

import os
from pathlib import Path

from moorage.sdk import Config, FilePath, Settings


class HubSettings(Settings, frozen=True, kw_only=True):
    endpoint: str | None = None
    """A mirror of the hub."""
    cache: FilePath | None = None
    use_cache: bool = True
    """Whether files in the cache are served in place, and used instead of a download."""

    @classmethod
    def of(cls, config: Config) -> "HubSettings":
        return config.plugin_settings("huggingface", cls)

    def address(self) -> str:
        return self.endpoint or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"

    def cache_folder(self) -> Path | None:
        if not self.use_cache:
            return None
        home = os.environ.get("HF_HOME") or Path(
            os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
        )
        return Path(self.cache or os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser().absolute()
