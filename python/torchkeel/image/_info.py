"""`jpeg_info`."""

import enum
from typing import NamedTuple

from torchkeel import _native

from . import _rocm
from ._inputs import Files, Source
from ._options import CURRENT_GPU, MAX_PIXELS, MAX_SCANS, Device, parse_options
from ._outcomes import error_of, outcome_of


class JpegInfo(NamedTuple):
    """What a file's header says, and what `decode_jpeg` would do with it.

    Attributes:
        channels: Of the decoded image. So are `height` and `width`, after any EXIF orientation.
        process: "baseline", "extended", "progressive" or "lossless".
        arithmetic: Whether the entropy coding is arithmetic instead of Huffman.
        precision: The number of bits in a sample.
        color_space: "gray", "YCbCr", "RGB", "CMYK", "YCCK" or "unknown".
        sampling: Each component's horizontal and vertical factors. `((2, 2), (1, 1), (1, 1))` is
            4:2:0.
        scans: The number of scans.
        orientation: The EXIF orientation, from 1 to 8.
        backend: The back end that would decode the file.
        declined: Why the GPU back end would pass the file on to the CPU, or None.
    """

    channels: int
    height: int
    width: int
    process: str
    arithmetic: bool
    precision: int
    color_space: str
    sampling: tuple[tuple[int, int], ...]
    scans: int
    orientation: int
    backend: str
    declined: str | None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


def jpeg_info(
    input: Source,
    mode: str | enum.Enum = "UNCHANGED",
    device: Device = "cpu",
    apply_exif_orientation: bool = False,
    *,
    backend: str = "auto",
    max_pixels: int | None = MAX_PIXELS,
    max_scans: int | None = MAX_SCANS,
    partial: bool = False,
) -> JpegInfo:
    """Reads one file's header. The arguments are `decode_jpeg`'s, and no GPU is needed.

    Raises:
        JpegError: If the header rules the file out. Damage in the image data is not seen here.
    """
    op = "jpeg_info"
    options = parse_options(
        op, mode, device, apply_exif_orientation, backend, max_pixels, max_scans, partial
    )
    if options.gpu == CURRENT_GPU:
        options = options._replace(gpu=0)
    if is_amd := _rocm.is_amd(options):
        _rocm.prefer_packaged_library()
    files = Files(op, (input,))
    text = _native.call(_native.ops._inspect_jpeg, *files.arrays(), *options, is_amd)
    fields = _native.load_json(text)
    outcome = outcome_of(files, 0, fields.pop("outcome"))
    if outcome.error:
        raise error_of(op, files, 0, outcome.error)
    fields["sampling"] = tuple(map(tuple, fields["sampling"]))
    return JpegInfo(**fields, backend=outcome.backend, declined=outcome.declined)
