import io

from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from moorage.plugins.llama.vision.pixels import read_pixels
from moorage.sdk import BadRequestError


def saved(kind):
    file = io.BytesIO()
    Image.linear_gradient("L").resize((16, 16)).save(file, kind)
    return file.getvalue()


@given(
    data=st.sampled_from([saved(kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "TIFF")]),
    at=st.integers(0, 200),
    cut=st.integers(0, 8),
    patch=st.binary(max_size=8),
)
def test_a_damaged_image_is_read_or_refused(data, at, cut, patch):
    try:
        image = read_pixels(data[:at] + patch + data[at + cut :])
    except BadRequestError as error:
        assert error.remedy
    else:
        assert image.mode == "RGB"
        assert min(image.size) > 0
