"""Images as their files' bytes, and the one way in which those become pixels.

An image is checked when it enters: by `image`. From then on it travels as its original bytes, and the renderer, the
engine and the trainer all decode it with `Media.to_pil`, so that they see the same pixels.
"""

import base64
import binascii
import hashlib
import io
import os
import re
import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from rollstream.errors import InputError, describe

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 10 << 20
MAX_IMAGE_PIXELS = 50_000_000
# Pillow knows more formats, and reads some of them by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_FILE_START = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a", re.S)
BASE64_STARTS = ("iVBORw0KGgo", "/9j/")
"""How a PNG and a JPEG begin in base 64."""
_MAX_CHECKED = 1 << 16
_checked: set[str] = set()
"""The digests of images that have decoded, since an agent sends each of its images again with every turn."""


class Media:
    """An input other than text, for which a prompt has placeholder tokens. `rs.image` makes one. It is immutable."""

    def __init__(self, kind: str, data: bytes) -> None:
        self.kind: str = kind
        """`image`. An engine must have the capability of this name."""
        self.data: bytes = data
        """The content of its file."""

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `data`, in hexadecimal."""
        return hashlib.sha256(self.data).hexdigest()

    @property
    def mime_type(self) -> str:
        """The file's type, such as `image/png`."""
        name = _open(self.data).format
        return "image/jpeg" if name == "MPO" else f"image/{name}".lower()

    @property
    def data_url(self) -> str:
        """The file as a data URL, which is how an OpenAI client sends it."""
        return f"data:{self.mime_type};base64,{base64.b64encode(self.data).decode()}"

    def to_pil(self) -> "Image":
        """Return the image as the model sees it: upright, in RGB, and on white where it is transparent."""
        return _to_rgb(_open(self.data))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Media) and (self.kind, self.data) == (other.kind, other.data)

    def __hash__(self) -> int:
        return hash(self.data)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{self.kind} {self.digest[:12]}, {len(self.data):,} bytes>"


class ProcessorSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """The Hugging Face processor that expanded an experience's placeholders, and so must make its pixel inputs."""

    name: str
    """The name or folder of its model."""
    revision: str | None = None
    """That model's revision, if the config pins one."""
    kwargs: dict[str, Any] = {}
    """The config's `engine.processor_kwargs`."""


def image(source: "str | os.PathLike[str] | bytes | Image | Media") -> Media:
    """Return an [image](images.md) for a message's content or a tool's result. This needs the `images` extra.

    Args:
        source: A file's path, its bytes, a data URL, or a PIL image, which is stored as a PNG. No address is fetched.

    Raises:
        InputError: It is no whole PNG, JPEG, WebP, GIF, BMP or TIFF file of one frame, or is over 10 MiB or 50 million
            pixels.
    """
    if isinstance(source, Media):
        return source
    if is_inline(source):
        return _checked_image(_bytes_of(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"an image is a path, bytes, a data URL or a PIL image, not {type(source).__name__}")
    if "://" in (path := os.fspath(source)):
        raise InputError(f"the image {path!r:.120} is an address, and none is fetched: download it first")
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise InputError("it is not a file")
        with open(path, "rb") as file:
            return _checked_image(file.read(MAX_IMAGE_BYTES + 1))
    except (OSError, ValueError, InputError) as error:
        raise InputError(f"cannot read {path!r:.200}: {getattr(error, 'strerror', None) or error}") from None


def is_image(value: object) -> bool:
    """Return whether a value is an image object, ours or Pillow's."""
    return isinstance(value, Media) or ("PIL.Image" in sys.modules and isinstance(value, _pillow().Image))


def is_inline(source: object) -> bool:
    """Return whether a source holds its image, so that `image` opens no file for it."""
    if isinstance(source, str):
        return source[:5].lower() == "data:"
    return isinstance(source, bytes | bytearray | memoryview) or is_image(source)


def as_data_url(encoded: str) -> str:
    """Return bare base 64 as a data URL. It needs no type, which is read from the file itself."""
    return encoded if is_inline(encoded) else f"data:;base64,{encoded}"


def looks_like_image(value: object) -> bool:
    """Return whether a value that might be anything is an image, or starts as the file of one does."""
    if isinstance(value, str):
        return value.startswith(("data:image/", *BASE64_STARTS))
    return bool(_FILE_START.match(value)) if isinstance(value, bytes | bytearray) else is_image(value)


def _bytes_of(source: Any) -> bytes:
    if isinstance(source, str):
        header, _, encoded = source.partition(",")
        if not header.lower().endswith(";base64"):
            raise InputError(f"an image's data URL must be in base64, and this starts {source!r:.40}")
        try:
            return base64.b64decode("".join(encoded.split()), validate=True)
        except (binascii.Error, ValueError) as error:
            raise InputError(f"an image's data URL is not valid base64: {error}") from None
    if not is_image(source):
        return bytes(source)
    _check_pixels(source)
    _to_rgb(source).save(file := io.BytesIO(), "PNG")
    if file.tell() > MAX_IMAGE_BYTES:
        raise InputError(
            f"a PIL image is stored as a PNG, and this one then takes more than the limit of {MAX_IMAGE_BYTES:,} "
            "bytes: give a photo as its JPEG's path or bytes, or make it smaller"
        )
    return file.getvalue()


def _checked_image(data: bytes) -> Media:
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"the image takes more than the limit of {MAX_IMAGE_BYTES:,} bytes")
    if (media := Media("image", data)).digest not in _checked:
        media.to_pil()
        if len(_checked) >= _MAX_CHECKED:
            _checked.clear()
        _checked.add(media.digest)
    return media


def _pillow() -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise InputError("images need Pillow: pip install 'rollstream[images]'") from None
    return PIL.Image


def _open(data: bytes) -> "Image":
    """Read an image's header, and refuse it before its pixels are decoded if they are too many."""
    pillow = _pillow()
    try:
        opened: Image = pillow.open(io.BytesIO(data), formats=_FORMATS)
        # A camera's JPEG may have a preview or a depth map after its picture.
        is_animated = opened.format != "MPO" and getattr(opened, "is_animated", False)
    except pillow.DecompressionBombError:
        raise InputError(f"the image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except pillow.UnidentifiedImageError:
        raise InputError(f"the image is no PNG, JPEG, WebP, GIF, BMP or TIFF file: it starts {data[:16]!r}") from None
    except Exception as error:
        raise InputError(f"the image is damaged: {describe(error)}") from None
    if is_animated:
        raise InputError("the image has several frames, of which the model would see only one")
    _check_pixels(opened)
    return opened


def _check_pixels(opened: "Image") -> None:
    if not 0 < opened.width * opened.height <= MAX_IMAGE_PIXELS:
        raise InputError(f"the image has {opened.width} x {opened.height} pixels; the limit is {MAX_IMAGE_PIXELS:,}")


def _to_rgb(opened: "Image") -> "Image":
    from PIL import ImageOps

    if opened.mode in ("I", "F"):
        raise InputError("the image has 32-bit values, whose range is unknown: save it with 8 bits for each channel")
    pillow = _pillow()
    try:
        upright: Image = ImageOps.exif_transpose(opened)
        if upright.mode.startswith("I;16"):  # `convert` would clip these values instead of scaling them.
            upright = pillow.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        if upright.has_transparency_data:
            upright = pillow.alpha_composite(pillow.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")
    except Exception as error:  # Pillow's decoders raise errors of many classes.
        raise InputError(f"the image is damaged: {describe(error)}") from None
