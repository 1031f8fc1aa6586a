"""What every model source needs: HTTP that retries, and blobs that resume."""

from moorage.sdk.download._blobs import Remote, fetch_blobs, holding, take_turn
from moorage.sdk.download._client import Client, RefusedError, SourceError, TransientError, check_host
from moorage.sdk.download._partial import Partial
from moorage.sdk.download._transfer import check_range, transfer

__all__ = [
    "Client",
    "Partial",
    "RefusedError",
    "Remote",
    "SourceError",
    "TransientError",
    "check_host",
    "check_range",
    "fetch_blobs",
    "holding",
    "take_turn",
    "transfer",
]
