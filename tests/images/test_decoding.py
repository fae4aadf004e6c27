"""Files of every depth and kind of transparency, as the pictures that a viewer shows."""

import base64
import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from images.miniatures import batch, photograph
from PIL import Image

from oodbench.api import Rows, UserError
from oodbench.api.images import DOMAINBED, Images, Transform, decode, new_images

STROKE = np.eye(8, dtype=bool)
RAMP = np.arange(64).reshape(8, 8) / 63
HEIC = base64.b64decode(  # 16×16 pixels of (200, 100, 50)
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAXxtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAACJpbG9jAAAAAERAAAEAAQAAAAABoAABAAAAAAAAADYAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABo"
    "dmMxAAAAAA5waXRtAAAAAAABAAAA/GlwcnAAAADcaXBjbwAAAHVodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEA"
    "GEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQApQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbqrprm4CGgwIAAAAyAAAAD"
    "AIRiAAEABkQBwXPBiQAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAAChjbGFwAAAAEAAAAAEA"
    "AAAQAAAAAf///9AAAAAC////0AAAAAIAAAAQcGl4aQAAAAADCAgIAAAAGGlwbWEAAAAAAAAAAQABBYECAwWEAAAAPm1k"
    "YXQAAAAyKAGvBjIWZzSJIPC79f//9jb/ZfgDks1snrhH6GPH5LeQkZ70X3sYUuU8dCD0nFO5zYA="
)


def saved(image, form, **how):
    image.save(data := io.BytesIO(), form, **how)
    return data.getvalue()


def png16(values, *chunks):
    """Write [rows, columns, channels] by the PNG specification, as Pillow cannot."""
    rows, columns, channels = values.shape
    header = struct.pack(">IIBBBBB", columns, rows, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    parts = [b"IHDR" + header, *chunks, b"IDAT" + lines, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part))
        for part in parts
    )


def tiff16(values, order, deflated, planes=1):
    """Write 16-bit RGB by the TIFF 6 specification."""
    rows, columns, _ = values.shape
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if deflated else strip
    tags = {256: columns, 257: rows, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 8, 277: 3}
    tags |= {278: rows, 279: len(strip), 284: planes}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, v, 0) for tag, v in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return start + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def images_of(folder, *files, transform=None):
    folder.mkdir(exist_ok=True)
    for number, data in enumerate(files):
        (folder / str(number)).write_bytes(data)
    return Images(folder, list(map(str, range(len(files)))), transform or Transform(8))


def levels(images, row):
    return (255 * batch(images, [row])[0, 0]).round().numpy()


def floats(values):
    return saved(Image.fromarray(values.astype(np.float32)), "TIFF")


def strokes(kind, ink):
    """A diagonal on a transparent ground, which mostly has the ink's own colour."""
    planes = np.stack([np.full((8, 8), ink), 255 * STROKE], 2).astype(np.uint8)
    match kind.split():
        case ["16-bit", mode]:
            return png16(planes[..., [0] * (len(mode) - 1) + [1]].astype(int) * 257)
        case ["palette", form]:
            image = Image.fromarray(STROKE.astype(np.uint8))
            image.putpalette([ink] * 6)
            return saved(image, form, transparency=0, optimize=False)
        case ["key", mode]:
            image = Image.fromarray(np.where(STROKE, ink, 7).astype(np.uint8)).convert(mode)
            return saved(image, "PNG", transparency=7 if mode == "L" else (7, 7, 7))
        case [mode, form]:
            return saved(Image.fromarray(planes).convert(mode), form, lossless=True)


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize(
    "kind",
    [
        *("RGBA PNG", "LA PNG", "RGBA TIFF", "LA TIFF", "RGBA WEBP", "palette PNG", "palette GIF"),
        *("key L", "key RGB", "16-bit LA", "16-bit RGBA"),
    ],
)
def test_strokes_on_a_transparent_ground_show_against_the_opposite_colour(kind, ink):
    picture = np.asarray(decode(strokes(kind, ink)))

    assert (picture == np.where(STROKE, ink, 255 - ink)[..., None]).all()


def test_half_transparent_colour_is_blended_with_white():
    data = saved(Image.new("RGBA", (2, 2), (200, 100, 0, 51)), "PNG")

    assert decode(data).getpixel((0, 0)) == (244, 224, 204)  # a fifth of it, and 204


DEEP = {
    "12 bits in a PNG": lambda v: saved(Image.fromarray((4095 * v).astype(np.uint16)), "PNG"),
    "12 bits in RGB": lambda v: png16(np.stack([4095 * v] * 3, 2)),
    "16-bit PGM": lambda v: b"P5 8 8 65535\n" + (65535 * v).astype(">u2").tobytes(),
    "12-bit PPM": lambda v: b"P6 8 8 65535\n" + (4095 * v.repeat(3)).astype(">u2").tobytes(),
    "RGB TIFF": lambda v: tiff16(np.stack([4095 * v] * 3, 2), "<", deflated=False),
    "packed RGB TIFF": lambda v: tiff16(np.stack([4095 * v] * 3, 2), ">", deflated=True),
    "32-bit TIFF": lambda v: saved(Image.fromarray((2**20 * v).astype(np.int32)), "TIFF"),
    "floats to 1": floats,
    "floats to 255": lambda v: floats(255 * v),
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_images_keep_their_contrast_and_their_brightness_beside_each_other(tmp_path, kind):
    images = images_of(tmp_path, DEEP[kind](RAMP), DEEP[kind](RAMP / 2))

    assert levels(images, 0) == pytest.approx(255 * RAMP, abs=1.01)
    assert levels(images, 1) == pytest.approx(127.5 * RAMP, abs=1.01)


def test_stray_pixels_and_nan_do_not_flatten_an_image(tmp_path):
    values = np.tile(1000 + 100 * RAMP, (8, 8))
    values[0, :4] = [65535, -9999, np.nan, np.inf]

    shown = levels(images_of(tmp_path, floats(values), transform=Transform(64)), 0)

    assert shown[0, :4].tolist() == [255, 0, 0, 255]
    assert np.ptp(shown[8:]) >= 48


def test_only_training_rows_set_the_scale_and_new_images_get_the_same(tmp_path):
    def fitted(folder, brightest):
        images = images_of(folder, floats(RAMP), floats(RAMP / 2), floats(RAMP * brightest))
        return images.fitted(Rows.of(images, [0, 1, 0])[:2])

    calm, glaring = fitted(tmp_path / "calm", 1), fitted(tmp_path / "glaring", 1000)
    glaring.preload()

    assert torch.equal(batch(calm, [0, 1]), batch(glaring, [0, 1]))
    assert glaring.legend() == {"resize": [8, 8], "range": [0, 1]}
    new = new_images(glaring.root, ["1"], glaring.legend() | {"shape": [3, 8, 8]})
    assert torch.equal(batch(new, [0]), batch(glaring, [1]))


def test_floats_and_whole_numbers_in_other_units_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"floats up to 1, as in .*0, and .* up to 65535"):
        images_of(tmp_path, floats(RAMP), DEEP["16-bit PGM"](RAMP))


def test_only_the_fingerprints_of_images_that_are_now_read_otherwise_have_changed(tmp_path):
    plain = b"P5 8 8 255\n" + bytes(range(64))
    deep = b"P5 8 8 65535\n" + bytes(range(128))
    transform = Transform(8, None, DOMAINBED)

    # Both are release 0.1's.
    assert images_of(tmp_path / "a", plain, transform=transform).fingerprint == "0338061a698e602b"
    assert images_of(tmp_path / "b", deep, transform=transform).fingerprint != "064df6bd3a71aece"


def test_a_picture_has_one_key_in_any_format_and_a_flat_one_at_any_size(tmp_path):
    picture = photograph(24, 30)
    same = [saved(picture, "PNG"), saved(picture, "BMP"), saved(picture.convert("RGBA"), "TIFF")]
    picture.putpixel((3, 3), (1, 2, 3))
    flat = [saved(Image.new("L", size, 9), "PNG") for size in [(4, 4), (9, 5)]]

    keys = images_of(tmp_path, *same, saved(picture, "PNG"), *flat).row_keys(np.arange(6)).tolist()

    assert [keys.index(key) for key in keys] == [0, 0, 0, 3, 4, 4]


@pytest.mark.parametrize("form", ["PNG", "BMP", "PPM", "GIF", "WEBP"])
def test_half_a_file_is_refused_and_not_half_black(form):
    data = saved(photograph(60, 60), form)

    with pytest.raises(UserError):
        decode(data[: len(data) // 2])


def test_deep_colour_that_pillow_would_garble_is_refused():
    with pytest.raises(UserError, match="plane by plane"):
        decode(tiff16(np.zeros((2, 2, 3)), "<", deflated=False, planes=2))


def test_a_phones_heic_photograph_is_read():
    assert decode(HEIC).getpixel((8, 8)) == pytest.approx((200, 100, 50), abs=3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_an_absurd_size_is_refused_before_it_is_decoded(side):
    with pytest.raises(UserError, match="more than 150,000,000 pixels"):
        decode(b"P5 %d %d 255\n" % (side, side))


SHAPES = st.tuples(st.integers(1, 9), st.integers(1, 9))


@given(
    SHAPES.flatmap(lambda shape: arrays(np.uint8, (*shape, 3))),
    st.sampled_from(["PNG", "BMP", "TIFF", "PPM", "WEBP"]),
)
def test_a_lossless_file_gives_back_its_pixels(pixels, form):
    assert np.array_equal(decode(saved(Image.fromarray(pixels), form, lossless=True)), pixels)


@given(SHAPES.flatmap(lambda shape: arrays(np.uint16, (*shape, 3))), st.integers(1, 8))
def test_deep_colour_turns_upright_as_its_high_bytes_do(values, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    deep = png16(values, b"eXIf" + exif.tobytes()[6:])
    high = saved(Image.fromarray((values >> 8).astype(np.uint8)), "PNG", exif=exif)

    assert np.array_equal(decode(deep, True, (0, 65536)), decode(high, True))


@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e3))
def test_a_ramp_at_any_offset_and_gain_keeps_its_order_and_64_levels(offset, gain):
    shown = np.asarray(decode(floats(gain * (offset / 1000 + RAMP))))[..., 0].ravel().astype(int)

    assert (np.diff(shown) >= 0).all()
    assert np.ptp(shown) >= 63


@settings(max_examples=300)
@given(
    st.sampled_from(
        [saved(photograph(12, 18), form) for form in ("PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP")]
        + [strokes("16-bit RGBA", 0), strokes("palette PNG", 0), *(f(RAMP) for f in DEEP.values())]
    ),
    st.floats(0, 1),
    st.binary(max_size=4),
)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_a_picture_or_a_reason(data, place, junk):
    cut = int(place**3 * len(data))  # mostly in the header
    damaged = data[:cut] + junk + data[cut + len(junk) :] if junk else data[:cut]

    with suppress(UserError):
        assert decode(damaged, upright=True).mode == "RGB"
