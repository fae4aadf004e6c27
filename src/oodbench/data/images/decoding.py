"""One image file's bytes as the RGB picture that a viewer shows."""

import hashlib
import io
import sys
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, TiffImageFile

from oodbench.data.images.depth import Extent, Scale, common_scale, to_bytes
from oodbench.util.errors import UserError, one_line

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # there is a limit below

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MOST_PIXELS = 150_000_000
_STRIP = 256  # rows that are copied at a time
_PALE = 192
"""A pixel with no channel darker than this hardly shows on white."""

_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@dataclass(frozen=True)
class Picture:
    """A file's content, before any scale or background is chosen."""

    colours: Image.Image | NDArray
    """In RGB or, if they have more than 8 bits, [rows, columns, 1 or 3] values."""
    alpha: Image.Image | None = None
    """None if it is opaque everywhere."""

    @property
    def extent(self) -> Extent | None:
        return None if isinstance(self.colours, Image.Image) else Extent.of(self.colours)

    @property
    def key(self) -> bytes:
        """Eight bytes that the same picture has in any format, and one colour at any size."""
        values, content = self.colours, hashlib.sha256()
        if isinstance(values, Image.Image):
            image = self.shown()
            flat = np.ptp(image.getextrema(), axis=1).max() == 0
            width, height = (1, 1) if flat else image.size
            content.update(repr((height, width)).encode())
            for top in range(0, height, _STRIP):
                content.update(image.crop((0, top, width, min(top + _STRIP, height))).tobytes())
        else:
            values = values[:1, :1] if values.min() == values.max() else values
            content.update(
                repr(values.shape).encode() + (self.alpha.tobytes() if self.alpha else b"")
            )
            for top in range(0, len(values), _STRIP):
                content.update(values[top : top + _STRIP].astype(np.float32).tobytes())
        return content.digest()[:8]

    def shown(self, scale: Scale | None = None) -> Image.Image:
        """Return it in RGB. Without a `scale`, deep values get one that suits this picture."""
        image = self.colours
        if not isinstance(image, Image.Image):
            scale = scale or common_scale([Extent.of(image)])
            strips = np.split(image, range(_STRIP, len(image), _STRIP))
            levels = np.concatenate([to_bytes(strip, scale) for strip in strips])
            image = Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0]).convert(
                "RGB"
            )
        if self.alpha is None:
            return image
        ground = Image.new("RGB", image.size, "black" if _is_pale(image, self.alpha) else "white")
        ground.paste(image, mask=self.alpha)
        return ground


def decode(data: bytes, upright: bool = False, scale: Scale | None = None) -> Image.Image:
    """Return a file's picture in RGB, or raise `UserError` with the reason that it has none."""
    return parse(data, upright).shown(scale)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise UserError(getattr(error, "strerror", None) or str(error)) from None


def parse(data: bytes, upright: bool) -> Picture:
    try:
        return _parse(data, upright)
    except UnidentifiedImageError:
        if data.startswith((b"II*\0", b"MM\0*")):
            raise UserError(
                "a TIFF file that is damaged, or is not grey, RGB or CMYK, or has floats in "
                "colour or in 64 bits"
            ) from None
        raise UserError("not an image" if data else "an empty file") from None
    except Image.DecompressionBombError:
        raise UserError(f"it has more than {_MOST_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UserError(one_line(error) or type(error).__name__) from None


def _parse(data: bytes, upright: bool) -> Picture:
    image = _open(data)
    values = _wide_channels(data, image, upright)
    if values is None:
        _load(image, upright)
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image)[..., None]
    if values is None:
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image.info.pop("transparency", None)
        return Picture(image if image.mode == "RGB" else image.convert("RGB"), _if_seen(alpha))
    alpha = None
    if values.shape[2] in (2, 4):
        values, alpha = values[..., :-1], Image.fromarray((values[..., -1] >> 8).astype(np.uint8))
    elif (clear := image.info.get("transparency")) is not None:
        alpha = Image.fromarray((values != clear).any(2)).convert("L")
    return Picture(values, _if_seen(alpha))


@cache
def _load_decoders() -> None:
    from pi_heif import register_heif_opener

    register_heif_opener()
    Image.init()


def _open(data: bytes) -> ImageFile.ImageFile:
    _load_decoders()
    if data.startswith(_JPEG_START) and not data.endswith(_JPEG_END):
        data += _JPEG_END  # VLCS has truncated files, which viewers show as far as they go
    # Pillow reads EPS by running another program on the file.
    image = Image.open(io.BytesIO(data), formats=[name for name in Image.ID if name != "EPS"])
    if image.width * image.height > _MOST_PIXELS:
        raise Image.DecompressionBombError
    return image


def _load(image: Image.Image, upright: bool) -> Image.Image:
    if upright:
        ImageOps.exif_transpose(image, in_place=True)
    image.load()
    return image


def _wide_channels(data: bytes, image: ImageFile.ImageFile, upright: bool) -> NDArray | None:
    """Return [rows, columns, channels] of a file with several 16-bit channels, else None.

    Pillow keeps only the high byte of those. Told the opposite byte order, it keeps the low one.
    """
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return None
    if isinstance(image, TiffImageFile):
        tags = image.tag_v2
        if tags.get(PLANAR_CONFIGURATION) == 2 and 16 in tags.get(BITSPERSAMPLE, ()):
            raise ValueError("its 16-bit colours are stored plane by plane. Save them interleaved")
    decoder, (layout, *others) = image.tile[0].codec_name, _arguments(image.tile[0])
    if decoder == "ppm" and others[-1] > 255:
        decoder, layout = "raw", "RGB;16B"
    if ";16" not in str(layout) or layout[-1] not in _OTHER_BYTE or "a" in layout:
        return None

    def read(layout: str) -> NDArray:
        again = _open(data)
        for position, tile in enumerate(again.tile):
            others = _arguments(tile)[1:] if tile.codec_name == decoder else ()
            given = (layout, *others) if others else layout
            again.tile[position] = tile._replace(codec_name=decoder, args=given)
        return np.asarray(_load(again, upright))

    if layout == "LA;16B":  # whose four bytes pass for RGBA's
        return read("RGBA").view(">u2")
    return read(layout).astype(np.uint16) << 8 | read(layout[:-1] + _OTHER_BYTE[layout[-1]])


def _arguments(tile: Any) -> tuple[Any, ...]:
    """Return what a tile's decoder is given. The first is the layout of a pixel's bytes."""
    return tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)


def _if_seen(alpha: Image.Image | None) -> Image.Image | None:
    return None if alpha is None or alpha.getextrema()[0] == 255 else alpha


def _is_pale(image: Image.Image, alpha: Image.Image) -> bool:
    """Tell whether nearly all that is drawn would vanish on white, as white strokes do."""
    weights = np.asarray(alpha)
    dark = (np.asarray(image) < _PALE).any(2)
    return bool(100 * weights[dark].sum() < weights.sum())
