"""Text files as people save them: with a byte order mark, in UTF-16, with any line ending."""

import json
import re

from moorage.core.errors import BadRequestError

# Western text has an accent here and there. Long runs are another script; a UTF-8 pair is a damaged file.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x81\x8d\x8f\x90\x9d]"
)


def decode_text(data: bytes) -> str:
    """Decode a text file, with `\\n` for every line ending.

    Raises `BadRequestError`, whose detail is `line`, where the encoding cannot be told.
    """
    encoding = json.detect_encoding(data)  # exact, where statistical detectors misread some valid UTF-8
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or _NOT_WESTERN.search(data):
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            cause = f"Line {line} is not {error.encoding.upper()} text."
            raise BadRequestError(cause, "Save the file as UTF-8.", line=line) from error
        text = data.decode("cp1252")
    # DOS tools end a file with Ctrl-Z, and an interrupted write can leave zeros.
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a\0"))
