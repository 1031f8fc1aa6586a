"""Finds the paths of images in a message, as they are typed, quoted, or dropped on a terminal."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from moorage.plugins.control.printing import remark
from moorage.sdk import BadRequestError

_START = re.compile(r"""(?<![^\s'"(,:])(?:file://|\.{0,2}[/\\](?!/)|~/|[A-Za-z]:\\)""")
_END = re.compile(r"\.(?:png|jpe?g|webp|gif|bmp|tiff?)\b", re.IGNORECASE)
_LONGEST_PATH = 1024


def attach_images(text: str, *, sees: bool) -> tuple[str, tuple[bytes, ...]]:
    """The text without those paths, and the files' bytes. A path that gives no image is left, with a word."""
    kept, images, done = "", [], 0
    for end in (match.end() for match in _END.finditer(text)):
        earliest = max(done, end - _LONGEST_PATH, text.rfind("\n", 0, end))
        starts = [match.start() for match in _START.finditer(text, earliest, end)]
        found = next(((start, path) for start in starts if (path := _file(text[start:end]))), None)
        if found is None:
            if sees and starts and " " not in text[starts[-1] : end]:
                remark(f"There is no file {text[starts[-1] : end]}, so no image was added.")
        elif not sees:
            remark(f"This model cannot see images, so {found[1]} was not added.")
        else:
            start, path = found
            quoted = int(text[start - 1 : start] == text[end : end + 1] in ("'", '"'))
            kept, done = kept + text[done : start - quoted], end + quoted
            images.append(_read(path))
            remark(f"Added image '{path}'")
    return (kept + text[done:]).strip(), tuple(images)


def starts_with_image(text: str) -> bool:
    end = _END.search(text)
    return end is not None and _file(text[: end.end()]) is not None


def _file(spelling: str) -> Path | None:
    plain = unquote(spelling.removeprefix("file://")) if spelling.startswith("file://") else spelling
    candidates = map(os.path.expanduser, (plain, re.sub(r"\\(.)", r"\1", plain)))
    return next((Path(path) for path in candidates if os.path.isfile(path)), None)  # noqa: PTH113 (never raises)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadRequestError(
            f"{path} cannot be read: {error.strerror}.", "Check its permissions."
        ) from error
