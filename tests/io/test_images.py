"""Decoding a user's images."""

import hashlib
import io
import runpy
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from aptune.backbone.images import ImageSource
from aptune.errors import AptuneError
from aptune.io import images
from tests.support.sample_images import PHOTO, encode_image

GRAY = PHOTO.convert("L")


def measure_error(content, expected):
    actual = ImageSource("x", content, is_custom=True).decode_image()
    assert (actual.mode, actual.size) == ("RGB", expected.size)
    return np.abs(np.asarray(actual, float) - np.asarray(expected.convert("RGB"))).mean()


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def make_high_depth_image(factor, dtype=np.uint16):
    return Image.fromarray((np.asarray(GRAY, np.float64) * factor).astype(dtype))


@pytest.mark.parametrize(
    ("image", "file_format", "expected"),
    [
        (PHOTO.convert("RGBA"), "PNG", PHOTO),
        (PHOTO.convert("CMYK"), "TIFF", PHOTO),
        (PHOTO.quantize(), "GIF", PHOTO.quantize()),
        (GRAY, "PNG", GRAY),
        (GRAY.convert("LA"), "PNG", GRAY),
        (make_high_depth_image(257), "PNG", GRAY),
        (make_high_depth_image(256), "TIFF", GRAY),
        (make_high_depth_image(16), "TIFF", GRAY),
        (make_high_depth_image(1), "PNG", GRAY),
        (make_high_depth_image(1 / 255, np.float32), "TIFF", GRAY),
    ],
)
def test_every_mode_decodes_to_the_expected_image(image, file_format, expected):
    assert measure_error(encode_image(image, file_format), expected) == 0


def test_lossy_formats_decode_close_to_the_expected_image():
    assert measure_error(encode_image(PHOTO, "WEBP", quality=95), PHOTO) < 4
    assert measure_error(encode_image(PHOTO.convert("CMYK"), "JPEG", quality=95), PHOTO) < 4


@pytest.mark.parametrize("file_format", ["PNG", "GIF", "TIFF"])
def test_transparency_is_composited_over_white(file_format):
    expected = PHOTO.quantize(200).convert("RGB")
    transparent = expected.convert("RGBA")
    transparent.paste((0, 0, 0, 0), (0, 0, 40, 64))
    expected.paste("white", (0, 0, 40, 64))
    assert measure_error(encode_image(transparent, file_format), expected) < (
        4 if file_format == "GIF" else 1e-9
    )


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "degrees"), [(3, 180), (6, 90), (8, 270)])
def test_exif_rotation_is_applied(file_format, orientation, degrees):
    quality = {"quality": 95} if file_format in ("JPEG", "WEBP") else {}
    content = encode_image(
        PHOTO.rotate(degrees, expand=True), file_format, exif=make_exif(orientation), **quality
    )
    assert measure_error(content, PHOTO) < 4


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_matches_pillow(orientation):
    content = encode_image(PHOTO, "PNG", exif=make_exif(orientation))
    assert measure_error(content, ImageOps.exif_transpose(Image.open(io.BytesIO(content)))) == 0


def test_corrupt_metadata_is_ignored():
    for file_format in ("JPEG", "PNG", "WEBP"):
        content = encode_image(
            PHOTO, file_format, exif=b"Exif\0\0not a TIFF", dpi=(72, 72), quality=95
        )
        assert measure_error(content, PHOTO) < 4
    # Rotated, with a resolution tag of the wrong type.
    tags = struct.pack("<H" + "HHI4s" * 2 + "I", 2, 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72", 0)
    rotated = PHOTO.rotate(90, expand=True)
    assert (
        measure_error(encode_image(rotated, "PNG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags), PHOTO)
        == 0
    )
    profile = bytes(16) + b"CMYK" + bytes(200)
    content = encode_image(PHOTO.convert("CMYK"), "JPEG", icc_profile=profile, quality=95)
    assert measure_error(content, PHOTO) < 4
    assert measure_error(content.replace(b"ICC_PROFILE\0\1\1", b"ICC_PROFILE\0\1\2"), PHOTO) < 4


def test_cache_key_changes_only_if_conversion_changes_the_image():
    upright, rotated = (
        encode_image(PHOTO, "JPEG", exif=make_exif(1)),
        encode_image(PHOTO, "JPEG", exif=make_exif(6)),
    )
    assert ImageSource("x", upright, is_custom=True).digest == hashlib.sha256(upright).hexdigest()
    assert ImageSource("x", rotated).digest == hashlib.sha256(rotated).hexdigest()
    assert ImageSource("x", rotated).digest != ImageSource("x", rotated, is_custom=True).digest
    assert ImageSource("x", rotated).decode_image().size == PHOTO.size


def test_heic_needs_the_extra(monkeypatch):
    content = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(PHOTO).save(content, quality=95)
    assert measure_error(content.getvalue(), PHOTO) < 4
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    fresh_module = runpy.run_path(images.__file__)  # its lazy import is not resolved yet
    with pytest.raises(AptuneError, match="pip install pillow-heif"):
        fresh_module["open_image"](io.BytesIO(content.getvalue()))


@pytest.mark.parametrize(
    ("size", "cause"),
    [((9000, 9000), "80,000,000 pixels"), ((60000, 60000), "80,000,000"), ((5000, 2), "thinner")],
)
def test_oversized_image_is_rejected_by_its_header(size, cause):
    content = bytearray(encode_image(PHOTO, "PNG"))
    content[16:24] = struct.pack(">II", *size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(AptuneError, match=cause):
        ImageSource("x", bytes(content), is_custom=True).decode_image()
