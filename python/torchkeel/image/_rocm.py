"""Decoding on a ROCm build of torch, where torch's operators finish what rocJPEG begins.

Upsampling and colour conversion use libjpeg-turbo's integer arithmetic, so they add no error.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from torchkeel import _native

from ._inputs import Files
from ._options import CPU, Options

# Like images are converted together to save launches. Each pixel takes about 40 bytes meanwhile.
_PIXELS_AT_ONCE = 2**23

# For EXIF's orientations, the dimensions to flip. From 5 on, the image is then transposed.
_FLIPS = {2: (-1,), 3: (-2, -1), 4: (-2,), 6: (-2,), 7: (-2, -1), 8: (-1,)}


class _Planes(NamedTuple):
    """As in include/keel/jpeg.h."""

    stored: int  # The buffer's planes.
    channels: int
    height: int
    width: int
    horizontal: int
    vertical: int
    orientation: int


def is_amd(options: Options) -> bool:
    """Whether the options' device is an AMD GPU, which torch calls "cuda" too."""
    return options.gpu != CPU and torch.version.hip is not None


@functools.cache
def prefer_packaged_library() -> None:
    """From ROCm 7.14, rocJPEG comes in a Python package, which the system's loader does not see."""
    if library := _native.find_packaged("_rocm_sdk_core/lib/librocjpeg.so.1"):
        _native.ops._prefer_rocjpeg(library)


def decode(
    op: str, files: Files, options: Options
) -> tuple[list[Tensor | None], int, Tensor | None]:
    """Gives what the native `_decode_jpeg` gives on other devices."""
    prefer_packaged_library()
    device = torch.device("cuda", options.gpu)
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise ValueError(f"{op}: cannot be captured in a graph, since it waits for the stream")
        place = torch.empty(0, dtype=torch.uint8, device=device), _stream(device)
        results, usual, report, layouts = _native.call(
            _native.ops._decode_jpeg_on_amd, *files.arrays(), files.count, *options, *place
        )

    alike = defaultdict(list)
    for index, layout in enumerate(_native.load_json(layouts)):
        if layout is None:
            results[index] = results[index].to(device)
        else:
            alike[_Planes(len(results[index]), *layout)].append(index)
    for planes, indices in alike.items():
        step = max(1, _PIXELS_AT_ONCE // (planes.height * planes.width))
        for chunk in (indices[start : start + step] for start in range(0, len(indices), step)):
            images = _finish(torch.stack([results[index] for index in chunk]), planes)
            for index, image in zip(chunk, images, strict=True):
                results[index] = image.clone(memory_format=torch.contiguous_format)
    return results, usual, report


def _stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def _finish(buffers: Tensor, planes: _Planes) -> Tensor:
    """From [images, 1 or 3, padded height, padded width] to the images, with any strides."""
    luma = buffers[:, :1, : planes.height, : planes.width]
    if planes.stored == 1:
        images = luma.expand(-1, planes.channels, -1, -1)
    else:
        images = _to_rgb(luma, _upsample(buffers[:, 1:], planes))
    if flips := _FLIPS.get(planes.orientation):
        images = images.flip(flips)
    return images.mT if planes.orientation >= 5 else images


def _upsample(buffers: Tensor, planes: _Planes) -> Tensor:
    rows = -(-planes.height // planes.vertical)
    columns = -(-planes.width // planes.horizontal)
    chroma = buffers[..., :rows, :columns].short()
    if planes.horizontal == planes.vertical == 2:
        chroma = _double(_double(chroma, -2, (0, 0)), -1, (8, 7)) >> 4
    elif planes.horizontal != planes.vertical:
        chroma = _double(chroma, -1 if planes.horizontal == 2 else -2, (1, 2)) >> 2
    return chroma[..., : planes.height, : planes.width]


def _double(samples: Tensor, dim: int, rounding: tuple[int, int]) -> Tensor:
    """Makes two of each sample: three times itself plus each neighbour, or itself at an edge."""
    size = samples.size(dim)
    edged = torch.cat([samples.narrow(dim, 0, 1), samples, samples.narrow(dim, -1, 1)], dim)
    first = (edged.narrow(dim, 0, size) + rounding[0]).add_(samples, alpha=3)
    second = (edged.narrow(dim, 2, size) + rounding[1]).add_(samples, alpha=3)
    return torch.stack([first, second], dim).flatten(dim - 1, dim)


def _to_rgb(luma: Tensor, chroma: Tensor) -> Tensor:
    """JFIF's full-range BT.601, with 16 bits of fraction."""
    blue, red = chroma.int().sub_(128).chunk(2, dim=1)
    terms = torch.cat([red * 91881, blue * -22554 - red * 46802, blue * 116130], dim=1)
    return terms.add_(2**15).bitwise_right_shift_(16).add_(luma).clamp_(0, 255).byte()
