"""Decoding a user's image file to the RGB image that a viewer shows."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
lazy from PIL import ImageCms
lazy from pillow_heif import HeifImageFile

from aptune.errors import AptuneError, format_error, require

MAX_PIXELS = 80_000_000  # below the size at which Pillow warns
MAX_ASPECT_RATIO = 1000  # resizing the short side to the encoder's size multiplies the long side
_TOO_LARGE_MESSAGE = f"it has more than the limit of {MAX_PIXELS:,} pixels: scale it down"
# `ImageOps.exif_transpose` also rewrites the other tags, and fails on one of the wrong type.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


class UnreadableImageError(AptuneError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"cannot read the image {name}: {cause}")
        self.cause = cause


@contextmanager
def open_image_file(name: str, content: bytes | None = None) -> Iterator[BinaryIO]:
    """Open the file `name`, or else `content`. Errors in the block become UnreadableImageError."""
    try:
        with Path(name).open("rb") if content is None else io.BytesIO(content) as file:
            yield file
    except UnidentifiedImageError as error:
        raise UnreadableImageError(name, "not an image file") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(name, _TOO_LARGE_MESSAGE) from error
    except Exception as error:  # Pillow's decoders raise many types on a corrupt file
        cause = getattr(error, "strerror", None) or format_error(error)
        raise UnreadableImageError(name, cause) from error


def open_image(file: BinaryIO) -> Image.Image:
    """Read only the header, so that an image beyond the size limits is never decoded."""
    try:
        image: Image.Image = Image.open(file)
    except UnidentifiedImageError:
        file.seek(8)
        if file.read(4) not in _HEIC_BRANDS:
            raise
        file.seek(0)
        try:
            image = HeifImageFile(file)
        except ImportError:
            raise AptuneError("HEIC needs the extra `heic`: pip install pillow-heif") from None
    _check_size(image)
    return image


def needs_conversion(image: Image.Image) -> bool:
    """Return whether `convert_to_rgb` can differ from CoOp's `convert`, from the header alone."""
    checks = (_has_high_bit_depth, _has_alpha, _has_cmyk_profile)
    return _get_transpose(image) is not None or any(check(image) for check in checks)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return an 8-bit RGB copy with EXIF orientation applied and transparency over white."""
    _check_size(image)
    if (transpose := _get_transpose(image)) is not None:
        image = image.transpose(transpose)
    if _has_high_bit_depth(image):
        image = Image.fromarray(_scale_to_uint8(np.asarray(image)))
    elif _has_alpha(image):
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    elif _has_cmyk_profile(image):
        cmyk, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        with suppress(ImageCms.PyCMSError):  # a viewer ignores a corrupt profile
            image = ImageCms.profileToProfile(image, cmyk, srgb, outputMode="RGB") or image
    return image.convert("RGB")


def suppress_pillow_warnings() -> None:
    """Hide Pillow's warnings in commands: they name no file, and real failures are raised."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


def _check_size(image: Image.Image) -> None:
    short, long = sorted(image.size)
    require(short * long <= MAX_PIXELS, _TOO_LARGE_MESSAGE)
    message = f"at {image.width} x {image.height} pixels it is thinner than 1:{MAX_ASPECT_RATIO:,}"
    require(0 < long <= MAX_ASPECT_RATIO * short, message)


def _get_transpose(image: Image.Image) -> Image.Transpose | None:
    if image.format == "TIFF":  # Pillow applies its orientation while decoding
        return None
    try:  # a PNG's own `getexif` would decode the pixels
        return _TRANSPOSES.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # corrupt EXIF raises many types, and a viewer ignores it
        return None


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _has_alpha(image: Image.Image) -> bool:
    return image.mode in ("RGBA", "RGBa", "LA", "PA") or "transparency" in image.info


def _has_cmyk_profile(image: Image.Image) -> bool:
    return image.mode == "CMYK" and (image.info.get("icc_profile") or b"")[16:20] == b"CMYK"


def _scale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Rescale to 0..255. Pillow would clip instead, which makes most 16-bit images white."""
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if low < 0 or high >= 2**16:
        values = np.rint((values - low) * 255 / (high - low or 1))
    elif high <= 1:
        values = np.rint(values * 255)
    else:  # cameras keep 8 or 12 bits in a 16-bit file
        values /= next(2 ** (bits - 8) for bits in (8, 12, 16) if high < 2**bits)
    return values.astype(np.uint8)
