"""What every model source needs: HTTP that retries, and blobs that resume."""

from moorage.sdk.download._blobs import Remote, fetch_blobs
from moorage.sdk.download._client import Client, RefusedError, SourceError, TransientError, check_host
from moorage.sdk.download._transfer import check_range

__all__ = [
    "Client",
    "RefusedError",
    "Remote",
    "SourceError",
    "TransientError",
    "check_host",
    "check_range",
    "fetch_blobs",
]
