"""Decompresses a request's body a piece at a time, so that its limits are met before it has grown."""

import sys
import zlib
from collections.abc import Iterator
from typing import Any

from moorage.core.errors import BadRequestError
from moorage.core.types.units import KIB

_PIECE_BYTES = 256 * KIB
_MOST_FRAMES = 4096
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


class UnknownEncodingError(BadRequestError):
    code, status = "unknown_encoding", 415


class Decompressor:
    """For one body, whose Content-Encoding is `encoding`."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._frame: Any = None
        self._frames = 0
        self._error: type[Exception] = zlib.error

    def feed(self, data: bytes, *, is_last: bool) -> Iterator[bytes]:
        piece = b""
        while data or (len(piece) == _PIECE_BYTES and not self._frame.eof):
            if self._frame is None or self._frame.eof:
                self._frame = self._open_frame()
            try:
                piece = self._frame.decompress(data, _PIECE_BYTES)
            except self._error as error:
                raise self._invalid(str(error)) from error
            # zlib hands back the input that it has not read yet, whereas zstd keeps it.
            data = (
                self._frame.unused_data if self._frame.eof else getattr(self._frame, "unconsumed_tail", b"")
            )
            yield piece
        if is_last and self._frame and not self._frame.eof:
            raise self._invalid("it is cut short")

    def _open_frame(self) -> Any:
        self._frames += 1
        if self._frames > _MOST_FRAMES:
            raise self._invalid(f"it has over {_MOST_FRAMES:,} frames")
        if self._encoding in ("gzip", "x-gzip", "deflate"):
            return zlib.decompressobj(_ZLIB_OR_GZIP)
        if self._encoding != "zstd":
            raise UnknownEncodingError(
                f"The body's Content-Encoding is {self._encoding!r:.40}, which is not supported.",
                "Use zstd, gzip or deflate, or send it uncompressed.",
            )
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        self._error = zstd.ZstdError
        return zstd.ZstdDecompressor()

    def _invalid(self, reason: str) -> BadRequestError:
        return BadRequestError(
            f"The body is not valid {self._encoding}: {reason}.", "Check the request's Content-Encoding."
        )
