"""What every model source needs: HTTP that retries, blobs that resume, and stand-ins made from headers."""

from moorage.sdk.download.blobs import Remote, fetch_blobs, take_turn
from moorage.sdk.download.client import Client, RefusedError, SourceError, check_host
from moorage.sdk.download.headers import check_loadable, fetch_start, stand_in_model, write_stand_in

__all__ = [
    "Client",
    "RefusedError",
    "Remote",
    "SourceError",
    "check_host",
    "check_loadable",
    "fetch_blobs",
    "fetch_start",
    "stand_in_model",
    "take_turn",
    "write_stand_in",
]
