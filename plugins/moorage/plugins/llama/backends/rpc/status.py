"""What a worker says of itself, in answer to `GET /status` on the port that also carries RPC."""

from msgspec import Struct

from moorage.sdk import Device

STATUS_VERSION = 1


class Build(Struct, frozen=True, kw_only=True):
    """The part of a status that every version of a worker will send."""

    version: int
    engine_version: str
    """The RPC handshake lets builds with different operations talk, so they are compared here."""


class WorkerStatus(Build, frozen=True, kw_only=True):
    instance: str
    """New each time the worker starts."""
    connections: int
    max_connections: int
    devices: tuple[Device, ...]
    """As the worker's own inventory has them now, in the order in which RPC numbers them."""
