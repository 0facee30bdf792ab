"""The other formats that turn up among JPEG files. Pillow reads them, one at a time."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ._inputs import Files
from ._options import Options
from ._outcomes import name_of
from ._recipe import Box

if TYPE_CHECKING:
    from PIL.Image import Image

# By Pillow's names. It is asked for no other format, since some of its readers run programs.
_SIGNATURES = {
    "PNG": rb"\x89PNG",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8",
    "BMP": rb"BM",
    "TIFF": rb"II\*\0|MM\0\*",
    "AVIF": rb"....ftypavi",
}
_SIGNATURE_BYTES = 12
_MAX_SIDE = 65535  # Matches src/jpeg/resizing/axis.h.
_ORIENTATION_TAG = 0x0112


class UnreadableError(Exception):
    """The message is the cause, as in "it is damaged"."""


def format_of(files: Files, index: int) -> str | None:
    head = files.content(index, _SIGNATURE_BYTES)
    matches = (name for name, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(matches, None)


def measure(op: str, files: Files, index: int, options: Options) -> tuple[int, int]:
    """The height and width, after any orientation."""
    with _opened(op, files, index) as image:
        width, height = image.size
        if width * height > options.max_pixels:
            raise UnreadableError(
                f"it has {width} x {height} pixels, and max_pixels is {options.max_pixels}"
            )
        if not 0 < min(width, height) <= max(width, height) <= _MAX_SIDE:
            raise UnreadableError(
                f"it has {width} x {height} pixels, and a side must have from 1 to {_MAX_SIDE}"
            )
        # Pillow turns a TIFF file by itself.
        is_turned = options.oriented and image.format != "TIFF"
        if is_turned and image.getexif().get(_ORIENTATION_TAG) in (5, 6, 7, 8):
            return width, height
        return height, width


def decode(op: str, files: Files, index: int, options: Options, box: Box) -> Tensor:
    """The box of the first frame, as contiguous RGB. Transparency is dropped, as by torchvision."""
    with _opened(op, files, index) as image:
        from PIL import ImageOps

        if options.oriented:
            ImageOps.exif_transpose(image, in_place=True)
        top, left, height, width = box
        crop = image.crop((left, top, left + width, top + height))
        if crop.mode.startswith("I;16"):  # Pillow's own conversion would clip it.
            grey = np.rint(np.asarray(crop) / 257).astype(np.uint8)
            return torch.from_numpy(np.stack([grey] * 3))
        if crop.mode in ("I", "F"):
            raise UnreadableError("it has signed or 32-bit samples, whose range is not known")
        crop.info.pop("transparency", None)
        return torch.from_numpy(np.asarray(crop.convert("RGB")).transpose(2, 0, 1).copy())


@contextlib.contextmanager
def _opened(op: str, files: Files, index: int) -> Iterator["Image"]:
    kind = format_of(files, index)
    assert kind is not None
    try:
        from PIL import Image
    except ImportError as error:
        # Masking such files would hide a part of the data set.
        message = f"{op}: {name_of(files, index)} is a {kind} file, which needs Pillow"
        raise ImportError(f"{message}: pip install pillow") from error
    try:
        source = files.paths.get(index) or io.BytesIO(files.content(index))
        with Image.open(source, formats=[kind]) as image:
            yield image
    except UnreadableError:
        raise
    except MemoryError:
        message = f"torchkeel: out of memory: could not decode {name_of(files, index)}"
        raise torch.OutOfMemoryError(message) from None
    except Exception as error:  # Its readers raise many types.
        raise UnreadableError(f"Pillow cannot read it as a {kind} file: {error}") from None
