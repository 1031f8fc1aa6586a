"""Images come inside the request. The server fetches no URL and opens no path on a client's word."""

import base64
import re

from moorage.sdk import BadRequestError, Image

_URL = re.compile(r"[a-z][a-z0-9+.-]{0,20}://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_REMEDY = "Send the file's bytes in base64, alone or in a data: URL."


def inline_image(text: str, field: str) -> Image:
    """Decode base64 of either alphabet, wrapped or unpadded, alone or in a `data:` URL."""
    if _URL.match(text):
        raise BadRequestError(
            f'An image in "{field}" is a URL, and Moorage fetches none.', _REMEDY, field=field
        )
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    digits = "".join(text.split()).rstrip("=")
    try:
        data = base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError as error:
        raise BadRequestError(f'An image in "{field}" is not base64.', _REMEDY, field=field) from error
    if not data:
        raise BadRequestError(f'An image in "{field}" is empty.', _REMEDY, field=field)
    return Image(data)
