"""`decode_jpeg`. A GPU takes microseconds for a file, so nothing here does more for each."""

import enum
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, overload

from torch import Tensor

from torchkeel import _native
from torchkeel._library import never_traced

from . import _nvjpeg, _rocm
from ._inputs import Files, Source
from ._options import MAX_PIXELS, MAX_SCANS, Device, Options, on_real_device, parse_options
from ._outcomes import Report

_Source = TypeVar("_Source", bound=Source)
_decode_jpeg = _native.ops._decode_jpeg.default


@overload
def decode_jpeg(
    input: Source,
    mode: str | enum.Enum = ...,
    device: Device = ...,
    apply_exif_orientation: bool = ...,
    *,
    backend: str = ...,
    on_error: Literal["raise"] = ...,
    max_pixels: int | None = ...,
    max_scans: int | None = ...,
    partial: bool = ...,
) -> Tensor: ...
@overload
def decode_jpeg(
    input: list[_Source] | tuple[_Source, ...],
    mode: str | enum.Enum = ...,
    device: Device = ...,
    apply_exif_orientation: bool = ...,
    *,
    backend: str = ...,
    on_error: Literal["raise"] = ...,
    max_pixels: int | None = ...,
    max_scans: int | None = ...,
    partial: bool = ...,
) -> list[Tensor]: ...
@overload
def decode_jpeg(
    input: Source,
    mode: str | enum.Enum = ...,
    device: Device = ...,
    apply_exif_orientation: bool = ...,
    *,
    backend: str = ...,
    on_error: str,
    max_pixels: int | None = ...,
    max_scans: int | None = ...,
    partial: bool = ...,
) -> Tensor | None: ...
@overload
def decode_jpeg(
    input: list[_Source] | tuple[_Source, ...],
    mode: str | enum.Enum = ...,
    device: Device = ...,
    apply_exif_orientation: bool = ...,
    *,
    backend: str = ...,
    on_error: str,
    max_pixels: int | None = ...,
    max_scans: int | None = ...,
    partial: bool = ...,
) -> list[Tensor | None]: ...
@never_traced
def decode_jpeg(
    input: Any,
    mode: str | enum.Enum = "UNCHANGED",
    device: Device = "cpu",
    apply_exif_orientation: bool = False,
    *,
    backend: str = "auto",
    on_error: str = "raise",
    max_pixels: int | None = MAX_PIXELS,
    max_scans: int | None = MAX_SCANS,
    partial: bool = False,
) -> Any:
    """Decodes JPEG files into contiguous uint8 tensors of shape [channels, height, width].

    The first four arguments are torchvision's, and the pixels are those that it gives on the CPU.

    Args:
        input: A file, or a list or tuple of files. A file is its bytes, its path, or a
            1-dimensional uint8 tensor.
        mode: "UNCHANGED", "GRAY" or "RGB", or an `ImageReadMode`.
        device: Where the images go. On a GPU the call waits for the current stream.
        apply_exif_orientation: Whether to turn each image as its EXIF data says.
        backend: "auto", "cpu", "cuda", "nvjpeg" or "rocjpeg". The CPU decodes the files that
            another declines; `record_outcomes` and the logger `torchkeel.image` say which and why.
        on_error: "raise", or "none" for None in place of each bad file.
        max_pixels: A larger image is refused before anything is allocated. None means no limit.
        max_scans: The same limit for the number of scans, each of which may cover the whole image.
        partial: Returns what a truncated or damaged file still holds, instead of raising an error.

    Returns:
        An image, or a list of them in the order of the files.

    Raises:
        JpegError: For the first bad file, with its index, its path and the cause.
        torch.OutOfMemoryError: If an image or its scratch space does not fit, on any device.
    """
    op = "decode_jpeg"
    options = parse_options(
        op, mode, device, apply_exif_orientation, backend, max_pixels, max_scans, partial
    )
    if isinstance(input, (list, tuple)):
        return decode_files(op, input, options, on_error)
    return decode_files(op, (input,), options, on_error)[0]


def decode_files(
    op: str, sources: Sequence[object], options: Options, on_error: str
) -> list[Tensor | None]:
    """The images of a batch. Errors name `op`."""
    if on_error not in ("raise", "none"):
        raise ValueError(f"{op}: on_error must be 'raise' or 'none', got {on_error!r}")
    options = on_real_device(op, options)
    files = Files(op, sources)
    images, usual, notes = decode_batch(op, files, options)
    report = Report(files)
    report.add(usual, notes)
    report.publish(op)
    if notes is not None and on_error == "raise" and report.errors():
        images.clear()  # The traceback would keep them.
        report.raise_first_error(op)
    return images


def decode_batch(
    op: str, files: Files, options: Options
) -> tuple[list[Tensor | None], int, Tensor | None]:
    """The images, with None for each bad file, and then what `Report.add` takes."""
    if options.backend == _nvjpeg.BACKEND:
        _nvjpeg.prefer_packaged_library()
    if _rocm.is_amd(options):
        images, usual, notes = _rocm.decode(op, files, options)
    else:
        images, usual, notes = _native.call(_decode_jpeg, *files.arrays(), files.count, *options)
    if len(images) < files.count:
        assert notes is not None
        for index, (_, _, error) in _native.load_json(notes):
            if error:
                images.insert(index, None)
    return images, usual, notes
