"""torchcodec's `decode_jpeg`, with its arguments and defaults, on torchkeel's decoders."""

import enum
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor

from torchkeel._library import never_traced

from ._decode import decode_files
from ._inputs import Source
from ._options import MAX_PIXELS, MAX_SCANS, Device, parse_options
from ._recipe import require_choice

__all__ = ["ImageReadMode", "decode_jpeg"]

_OP = "decode_jpeg"
_Source = TypeVar("_Source", bound=Source)


class ImageReadMode(enum.Enum):
    """torchcodec's modes. Its own enumeration and the modes' names are taken as well."""

    UNCHANGED = 0
    GRAY = 1
    GRAY_ALPHA = 2
    RGB = 3
    RGB_ALPHA = 4
    RGBA = 4


@overload
def decode_jpeg(
    source: Source,
    *,
    mode: str | enum.Enum = ...,
    output_dtype: torch.dtype | Literal["auto"] = ...,
    device: Device = ...,
    max_pixels: int | None = ...,
    max_scans: int | None = ...,
    partial: bool = ...,
) -> Tensor: ...
@overload
def decode_jpeg(
    source: list[_Source] | tuple[_Source, ...],
    *,
    mode: str | enum.Enum = ...,
    output_dtype: torch.dtype | Literal["auto"] = ...,
    device: Device = ...,
    max_pixels: int | None = ...,
    max_scans: int | None = ...,
    partial: bool = ...,
) -> list[Tensor]: ...
@never_traced
def decode_jpeg(
    source: Any,
    *,
    mode: str | enum.Enum = "RGB",
    output_dtype: torch.dtype | Literal["auto"] = torch.uint8,
    device: Device = "cpu",
    max_pixels: int | None = MAX_PIXELS,
    max_scans: int | None = MAX_SCANS,
    partial: bool = False,
) -> Any:
    """Decodes JPEG files into tensors of shape [channels, height, width], turned as EXIF says.

    Args:
        source: A path, bytes or a 1-dimensional uint8 tensor, or a list or tuple of them.
        mode: "UNCHANGED", "GRAY", "GRAY_ALPHA", "RGB" or "RGB_ALPHA". The alpha channel is opaque.
        output_dtype: uint8, "auto" for the same, or uint16 for values from 0 to 65,535.

    The other arguments are those of `torchkeel.image.decode_jpeg`.

    Returns:
        An image, or a list of them in the order of the files.

    Raises:
        JpegError: For the first bad file.
        OSError: If that is a path that cannot be read.
    """
    require_choice(_OP, "output_dtype", output_dtype, (torch.uint8, torch.uint16, "auto"))
    name = _parse_mode(mode).name
    colors = name.removesuffix("_ALPHA")
    options = parse_options(_OP, colors, device, True, "auto", max_pixels, max_scans, partial)
    is_batch = isinstance(source, list | tuple)
    try:
        images: list[Any] = decode_files(_OP, source if is_batch else (source,), options, "raise")
    except ValueError as error:
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        raise
    if name == "UNCHANGED":  # In torchcodec's CMYK, zero means no ink.
        images = [image.bitwise_not_() if len(image) == 4 else image for image in images]
    if name != colors:
        images = [torch.cat([image, torch.full_like(image[:1], 255)]) for image in images]
    if output_dtype == torch.uint16:
        images = [image.int().mul_(257).to(torch.uint16) for image in images]
    return images if is_batch else images[0]


def _parse_mode(mode: object) -> ImageReadMode:
    name = mode.name if isinstance(mode, enum.Enum) else mode
    if not isinstance(name, str):
        raise TypeError(f"{_OP}: mode must be a string or an ImageReadMode, got {mode!r}")
    if name.upper() not in ImageReadMode.__members__:
        names = tuple(known.name for known in ImageReadMode)
        raise ValueError(f"{_OP}: mode must be one of {names}, got {name!r}")
    return ImageReadMode[name.upper()]
