"""The `[plugins.openai]` table."""

from moorage.sdk import MIB, Bytes, Config, Settings


class OpenAISettings(Settings, frozen=True, kw_only=True):
    store: Bytes = 64 * MIB
    """The memory for stored responses, over all API keys. With 0, none is stored."""

    @classmethod
    def of(cls, config: Config) -> "OpenAISettings":
        return config.plugin_settings("openai", cls)
