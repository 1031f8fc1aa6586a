"""What the server and a child say to each other: MessagePack, each message behind its length."""

import struct

from msgspec import Raw, Struct, msgpack

from moorage.core.errors import Failed
from moorage.core.types.models import Progress
from moorage.core.types.settings import Config

LENGTH = struct.Struct("<I")


class Hello(Struct, frozen=True, kw_only=True):
    disabled_plugins: tuple[str, ...]
    spare: bool


class Call(Struct, frozen=True):
    module: str
    function: str
    argument: Raw
    config: Config
    environment: dict[str, str]


class Reported(Struct, frozen=True, tag=True):
    progress: Progress


class Returned(Struct, frozen=True, tag=True):
    value: Raw


Response = Reported | Returned | Failed


def frame(message: object) -> bytes:
    payload = msgpack.encode(message)
    return LENGTH.pack(len(payload)) + payload
