"""The `[plugins.registry]` table."""

import re

from moorage.sdk import Config, Settings
from moorage.sdk.store import DEFAULT_HOST, Name


class RegistrySettings(Settings, frozen=True, kw_only=True):
    mirror: str | None = None
    """The URL of a registry that stands in for Ollama's own."""

    @classmethod
    def of(cls, config: Config) -> "RegistrySettings":
        return config.plugin_settings("registry", cls)

    def origin(self, reference: str, name: Name) -> str:
        """Plain HTTP is used where the reference says so, and on this machine unless it says otherwise."""
        if name.host == DEFAULT_HOST:
            return self.mirror or f"https://{DEFAULT_HOST}"
        scheme, written, _ = reference.strip().partition("://")
        is_local = re.fullmatch(r"(localhost|127(\.[0-9]+){3})(:[0-9]+)?", name.host)
        return f"{scheme if written else 'http' if is_local else 'https'}://{name.host}"
