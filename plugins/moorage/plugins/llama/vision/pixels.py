"""From an image file to pixels, as a person would see it: upright, and on white where it is transparent."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from PIL import Image, ImageOps

from moorage.sdk import BadRequestError

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "TIFF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # The limit here is lower.


def read_size(data: bytes) -> tuple[int, int]:
    """The size from the header, before any EXIF rotation. Raises `BadRequestError`."""
    with _opened(data) as image:
        return image.size


def read_pixels(data: bytes) -> Image.Image:
    """An RGB image; of an animation, the first frame. Raises `BadRequestError`."""
    with _opened(data) as image:
        return _on_white(ImageOps.exif_transpose(image))


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:  # A small file can unpack to gigabytes.
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise BadRequestError(
            f"An image has more than {MAX_PIXELS:,} pixels.", "Scale it down.", field="images"
        ) from error
    except Exception as error:  # Pillow's decoders raise all manner of things.
        raise BadRequestError(
            "An image is damaged, or is not in a known format.",
            "Send a whole PNG, JPEG, WebP, GIF, BMP, AVIF or TIFF file.",
            field="images",
        ) from error


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Converting would clip it to white, not scale it.
        image = image.convert("I").point(lambda value: value / 256)
    elif image.mode in ("I", "F"):  # These have no fixed range, so the brightest pixel is white.
        brightest = cast("float", image.getextrema()[1]) or 1
        image = image.point(lambda value: value * (255 / brightest))
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
