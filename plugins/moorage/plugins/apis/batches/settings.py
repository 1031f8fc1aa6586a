"""The `[plugins.batches]` table."""

from pathlib import Path

from moorage.sdk import GIB, MIB, Bytes, Config, Count, FilePath, Seconds, Settings

DAY = 86400


class BatchSettings(Settings, frozen=True, kw_only=True):
    database: FilePath | None = None
    """The file that holds files, batches and results. Unset, it is `batches.db` in `MOORAGE_HOME`."""
    upload: Bytes = 256 * MIB
    """The size of an uploaded file, or of the body that creates a message batch."""
    lines: Count = 100_000
    """The most requests in a batch."""
    disk: Bytes = 8 * GIB
    """What files, batches and results may take, over all API keys."""
    disk_per_key: Bytes = 2 * GIB
    """What those of one API key may take."""
    window: Seconds = DAY
    """How long a batch may run where its request does not say."""
    retention: Seconds = 30 * DAY
    """How long a file stays, and a batch once it has ended."""

    @property
    def job_window(self) -> float:
        """Both APIs give a date for it, so it cannot be infinite."""
        return min(self.window, 9999 * DAY)

    @classmethod
    def of(cls, config: Config) -> "BatchSettings":
        return config.plugin_settings("batches", cls)

    @classmethod
    def path(cls, config: Config) -> Path:
        return Path(cls.of(config).database or Path(config.home, "batches.db"))
