"""Text files as people save them: with a byte order mark, in UTF-16, with any line ending."""

import codecs
import re

from moorage.core.errors import BadRequestError

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# Western text has an accent here and there. Long runs are another script; a UTF-8 pair is a damaged file.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


def decode_text(data: bytes) -> str:
    """Decode a text file, with `\\n` for every line ending.

    Raises `BadRequestError`, whose detail is `line`, where the encoding cannot be told.
    """
    encoding = _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = _decode_western(data) if encoding == "utf-8" else ""
        if not text:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise BadRequestError(
                f"Line {line} is not {encoding.upper()} text.", "Save the file as UTF-8.", line=line
            ) from error
    # DOS tools end a file with Ctrl-Z, and an interrupted write can leave zeros.
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a\0"))


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    match [byte == 0 for byte in data[:2]]:  # UTF-16 with no mark: the first character is nearly always ASCII
        case [False, True]:
            return "utf-16-le"
        case [True, False]:
            return "utf-16-be"
    return "utf-8"


def _decode_western(data: bytes) -> str:
    """The text, if it looks like what Windows calls ANSI; otherwise nothing."""
    if _NOT_WESTERN.search(data):
        return ""
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return ""
