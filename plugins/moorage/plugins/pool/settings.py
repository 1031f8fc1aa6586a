"""The `[plugins.pool]` table."""

from moorage.sdk import Config, Settings


class PoolSettings(Settings, frozen=True, kw_only=True):
    valkey: str | None = None
    """The URL of the Valkey or Redis that the members share. Set, this server joins the pool."""
    secret: str | None = None
    """A long random string that is the same on every member. It encrypts all that they share."""
    advertise: str | None = None
    """Where the other members reach this one, as `HOST:PORT` or a URL. Unset, the address it listens on."""

    def __post_init__(self) -> None:
        if self.valkey and not self.secret:
            raise ValueError("`valkey` needs a `secret`, such as the output of `openssl rand -hex 32`")

    @classmethod
    def of(cls, config: Config) -> "PoolSettings":
        return config.plugin_settings("pool", cls)
