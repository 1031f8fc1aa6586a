"""The whole path of an image, with generated projectors."""

import io

import numpy as np
import pytest
from PIL import Image as Pillow

from moorage.plugins.llama.bindings import abi
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.vision.pixels import read_pixels
from moorage.sdk import MIB, BadRequestError, Image
from tests.engine import tiny
from tests.engine.loading import decode, measure


def picture(colour="red", size=(64, 48), kind="PNG", mode="RGB", **options):
    file = io.BytesIO()
    Pillow.new(mode, size, colour).save(file, kind, **options)
    return Image(file.getvalue())


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    return tiny.write_projector(tmp_path_factory.mktemp("vision") / "projector.gguf")


def tile_of(loaded, image):
    (tile,) = (item for item in loaded.prepare_image(image) if not isinstance(item, int))
    return tile


def logits_after(loaded, image, sequence):
    decode(loaded.session, [1], sequence=sequence)
    position = loaded.session.decode_media(tile_of(loaded, image), sequence, 1)
    return decode(loaded.session, [80], sequence=sequence, position=position)


def test_what_an_image_shows_reaches_the_logits(load, tiny_model, projector):
    loaded = load(tiny_model, projector=projector)
    images = (picture("red"), picture("red", kind="BMP"), picture("blue"))
    red, red_again, blue = (logits_after(loaded, image, sequence) for sequence, image in enumerate(images))
    assert np.allclose(red, red_again, atol=0.01)
    assert not np.allclose(red, blue, atol=0.05)


def test_an_image_counts_its_markers_and_is_known_by_its_bytes(load, tiny_model, projector):
    loaded = load(tiny_model, projector=projector)
    red, same, blue = (tile_of(loaded, picture(colour)) for colour in ("red", "red", "blue"))
    assert red.digest == same.digest != blue.digest
    assert loaded.image_tokens(picture()) == len(loaded.prepare_image(picture())) - 1 + red.tokens > 16
    assert loaded.session.decode_media(red, 0, 0) == red.tokens
    assert llama.llama_memory_seq_pos_max(llama.llama_get_memory(loaded.session.context), 0) == red.tokens - 1


@pytest.mark.parametrize("size", [(280, 140), (1, 1), (3000, 2)])
def test_an_image_with_rows_and_columns_takes_fewer_positions_than_tokens(load, tmp_path, size):
    model = tiny.write_model(tmp_path / "model.gguf", architecture="qwen2vl")
    projector = tiny.write_projector(tmp_path / "projector.gguf", kind="qwen2vl_merger")
    loaded = load(model, projector=projector, batch=32, extra={"image_min_tokens": 8})
    assert np.isfinite(logits_after(loaded, picture(size=size), 0)).all()
    tile = tile_of(loaded, picture(size=(280, 140)))
    assert (tile.tokens, loaded.session.decode_media(tile, 1, 0)) == (10 * 5, 10)


def test_a_projector_is_counted_before_it_loads(load, tiny_model, projector):
    planned, loaded = measure(tiny_model, projector=projector), load(tiny_model, projector=projector)
    (use,), (expected,) = loaded.placement().devices, planned.devices
    assert use.weights_bytes == expected.weights_bytes > measure(tiny_model).devices[0].weights_bytes
    assert use.compute_bytes == pytest.approx(expected.compute_bytes, abs=0.01 * MIB)
    assert not planned.estimated


def test_a_projector_outlasts_a_resize(load, tiny_model, projector):
    loaded = load(tiny_model, projector=projector)
    before = logits_after(loaded, picture(), 0)
    loaded.resize(1024)
    assert np.allclose(logits_after(loaded, picture(), 0), before, atol=0.01)


def test_a_full_pool_is_told_apart_from_a_failure(load, tiny_model, projector):
    loaded = load(tiny_model, projector=projector, context=256)
    decode(loaded.session, [80] * 245)
    assert loaded.session.decode_media(tile_of(loaded, picture()), 1, 0) is None


def test_an_image_that_must_be_read_at_once_never_overflows_the_batch(load, tiny_model, projector):
    with pytest.raises(BadRequestError, match=r"16 tokens at once.*at least 16"):
        load(tiny_model, projector=projector, batch=8).prepare_image(picture())


def test_a_large_image_is_scaled_to_the_batch_where_the_projector_can(load, tmp_path, tiny_model):
    projector = tiny.write_projector(tmp_path / "projector.gguf", kind="gemma4uv")
    large = picture(size=(900, 900))
    small, roomy = (load(tiny_model, projector=projector, batch=batch, context=1024) for batch in (128, 1024))
    assert tile_of(small, large).tokens < 160 < 400 < tile_of(roomy, large).tokens
    assert np.isfinite(logits_after(small, large, 0)).all()
    assert np.isfinite(logits_after(load(tiny_model, projector=projector, batch=32), large, 0)).all()


@pytest.mark.parametrize("batch", [32, 128])
def test_without_the_cpp_interface_an_image_is_scaled_alike(load, tmp_path, tiny_model, monkeypatch, batch):
    def tokens(name):
        projector = tiny.write_projector(tmp_path / name, kind="gemma4uv")
        return tile_of(load(tiny_model, projector=projector, batch=batch), picture(size=(1920, 1080))).tokens

    known = tokens("known.gguf")
    monkeypatch.setattr(abi, "_is_known_library", lambda: False)
    assert tokens("learnt.gguf") == known


def test_a_model_without_a_projector_cannot_see(load, tiny_model):
    assert load(tiny_model).prepare_image(picture()) is None


def test_another_models_projector_is_left_out_with_a_warning(load, tmp_path, tiny_model):
    [warning] = load(tiny_model, projector=tiny.write_projector(tmp_path / "w.gguf", text_width=128)).warnings
    assert warning.code == "vision_unavailable" and "mismatch" in warning.message


def test_a_file_that_is_no_projector_is_left_out_of_the_dry_run(tmp_path, tiny_model):
    assert measure(tiny_model, projector=tiny.write_adapter(tmp_path / "adapter.gguf")) == measure(tiny_model)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "TIFF"])
def test_each_format_is_read(kind):
    assert read_pixels(picture("red", kind=kind).data).getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=3)


def test_an_image_is_read_as_a_person_sees_it():
    sideways = Pillow.Exif()
    sideways[0x0112] = 6
    assert read_pixels(picture(size=(64, 48), kind="JPEG", exif=sideways).data).size == (48, 64)
    assert read_pixels(picture((0, 0, 0, 0), mode="RGBA").data).getpixel((0, 0)) == (255, 255, 255)
    assert read_pixels(picture(0x8000, mode="I;16").data).getpixel((0, 0)) == (128, 128, 128)
    assert read_pixels(picture(0x8000, mode="I;16B", kind="TIFF").data).getpixel((0, 0)) == (128, 128, 128)
    assert read_pixels(picture(0.5, mode="F", kind="TIFF").data).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    "data", [b"", b"RIFF....WAVEfmt ", picture().data[:60], picture(kind="PPM").data], ids=len
)
def test_what_is_not_a_whole_image_is_a_bad_request(data):
    with pytest.raises(BadRequestError, match="Send a whole PNG"):
        read_pixels(data)


def test_a_small_file_with_a_huge_image_is_refused_before_it_is_unpacked():
    with pytest.raises(BadRequestError, match="more than 64,000,000 pixels"):
        read_pixels(picture(0, size=(9000, 9000), mode="1").data)


def test_an_image_holds_its_pixels_only_from_its_first_tile_to_its_last(load, tmp_path, tiny_model):
    projector = tiny.write_projector(tmp_path / "projector.gguf", kind="idefics3")
    loaded, position, held = load(tiny_model, projector=projector), 0, []
    tiles = [item for item in loaded.prepare_image(picture(size=(64, 64))) if not isinstance(item, int)]
    for tile in tiles:
        held.append(tile.picture.chunks is not None)
        position = loaded.session.decode_media(tile, 0, position)
    assert held == [False] + [True] * 16 and tiles[-1].picture.chunks is None
    assert position == 17 * 16 and len({tile.digest for tile in tiles}) == 17
