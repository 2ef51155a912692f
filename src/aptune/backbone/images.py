"""Image files, identified by their content."""

import hashlib
import io
from dataclasses import dataclass
from functools import cached_property

from PIL import Image

from aptune.errors import require
from aptune.io.files import hash_values
from aptune.io.images import convert_to_rgb, needs_conversion, open_image, open_image_file


@dataclass(frozen=True)
class ImageSource:
    """The image file at `path`, or the bytes `content` under that name.

    With `is_custom` it is decoded as a viewer shows it, else as in CoOp: RGB, ignoring EXIF tags.
    """

    path: str
    content: bytes | None = None
    is_custom: bool = False

    @cached_property
    def digest(self) -> str:
        """The file's SHA-256, rehashed if `is_custom` changes the pixels. Fails on a non-image."""
        return self._read_image()[1]

    def decode_image(self) -> Image.Image:
        image, digest = self._read_image()
        # Otherwise the new image's features would be cached under the old digest.
        require(digest == self.digest, f"the image {self.path} changed during the run")
        with open_image_file(self.path, b""):  # adds the path to decoding errors
            return convert_to_rgb(image) if self.is_custom else image.convert("RGB")

    def _read_image(self) -> tuple[Image.Image, str]:
        with open_image_file(self.path, self.content) as file:
            content = file.read()
            image = (open_image if self.is_custom else Image.open)(io.BytesIO(content))
            digest = hashlib.sha256(content).hexdigest()
            is_converted = self.is_custom and needs_conversion(image)
            return image, hash_values(digest, "tidied") if is_converted else digest
