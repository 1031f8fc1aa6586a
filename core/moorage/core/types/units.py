"""Numbers that the config file may spell with a unit. Once read, they are plain numbers."""

from typing import Annotated

from msgspec import Meta


def unit(name: str, ge: float | None = None, le: float | None = None) -> Meta:
    """Marks a type for the config's reader, and for its JSON Schema."""
    return Meta(ge=ge, le=le, extra={"unit": name}, extra_json_schema={"x-unit": name})


Bytes = Annotated[int, unit("bytes", ge=0)]
"""A setting that is a size: `"1GiB"`, `"512 MB"`, or a number of bytes."""

Seconds = Annotated[float, unit("seconds", ge=0)]
"""A setting that is a duration: `"30s"`, `"1h30m"`, `"forever"` (infinity), or a number of seconds."""

Deadline = Annotated[float, unit("seconds", ge=0.1)]
"""`Seconds` within which something must happen, and which nothing could meet if there were none."""

Count = Annotated[int, unit("count", ge=1, le=2**31 - 1)]
"""A setting that is a positive count: `"32k"` (32,768), or a number."""

FilePath = Annotated[str, unit("path")]
"""A setting that is a path. `~` is expanded, and a relative path starts at the config file's folder."""

Reference = Annotated[str, unit("reference")]
"""A model's name, or a path, which is read as a `FilePath` is."""

Address = Annotated[str, unit("address")]
"""`"127.0.0.1:11434"`, `":8080"`, `"[::1]:8080"`, or a port."""

KIB, MIB, GIB = 2**10, 2**20, 2**30
"""Bytes in a kibibyte, a mebibyte and a gibibyte."""


def format_bytes(count: float) -> str:
    """As messages spell a size: `9.1 GiB`, `138 MiB`."""
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    return f"{count / MIB:.0f} MiB" if count >= MIB else f"{count / KIB:.0f} KiB"
