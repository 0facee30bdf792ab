"""Batched JPEG decoding, with libjpeg-turbo's pixels on every device. See docs/jpeg.md."""

from torchkeel.image._decode import decode_jpeg
from torchkeel.image._info import JpegInfo, jpeg_info
from torchkeel.image._options import ImageReadMode
from torchkeel.image._outcomes import JpegError, Outcome, record_outcomes
from torchkeel.image._resize import decode_resized

__all__ = [
    "ImageReadMode",
    "JpegError",
    "JpegInfo",
    "Outcome",
    "decode_jpeg",
    "decode_resized",
    "jpeg_info",
    "record_outcomes",
]
