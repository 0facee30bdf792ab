"""Batched JPEG decoding, with the same pixels on every device. See docs/reference/jpeg.md."""

from ._decode import decode_jpeg
from ._info import JpegInfo, jpeg_info
from ._loader import ImageLoader
from ._options import ImageReadMode
from ._outcomes import JpegError, Outcome, record_outcomes
from ._resize import decode_resized

__all__ = [
    "ImageLoader",
    "ImageReadMode",
    "JpegError",
    "JpegInfo",
    "Outcome",
    "decode_jpeg",
    "decode_resized",
    "jpeg_info",
    "record_outcomes",
]
