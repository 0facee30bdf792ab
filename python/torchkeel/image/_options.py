"""Checks the arguments that the decoding functions share, and turns them into numbers."""

import enum
import functools
from typing import NamedTuple

import torch

# Both as in include/keel/jpeg.h.
BACKENDS = ("auto", "cpu", "cuda", "nvjpeg", "rocjpeg")
_MODES = ("UNCHANGED", "GRAY", "RGB")

MAX_PIXELS = 2**28
MAX_SCANS = 256

CPU = -1
CURRENT_GPU = -2

Device = str | int | torch.device


class ImageReadMode(enum.Enum):
    """torchvision's modes that JPEG files have. Its own enumeration is taken as well."""

    UNCHANGED = 0
    GRAY = 1
    RGB = 3


class Options(NamedTuple):
    """The last arguments of the native operators."""

    mode: int
    gpu: int  # An index, CPU or CURRENT_GPU.
    oriented: bool
    backend: int
    max_pixels: int
    max_scans: int
    partial: bool


def parse_options(op: str, *arguments: object) -> Options:
    """Takes the mode, device, orientation flag, back end, both limits and `partial`."""
    try:
        return _parse_once(op, *arguments)
    except TypeError:  # The cache's own error for an unhashable argument would not name it.
        pass
    return _parse(op, *arguments)


def on_real_device(op: str, options: Options) -> Options:
    """The options with the index of a GPU that is there, if they ask for one."""
    if options.gpu == CPU:
        return options
    if not torch.cuda.is_initialized() and not torch.cuda.is_available():  # type: ignore[no-untyped-call]
        raise ValueError(f"{op}: device must be the CPU, since torch finds no GPU, got 'cuda'")
    current = torch.cuda.current_device()  # It explains itself in a child that was forked too late.
    if options.gpu == CURRENT_GPU:
        return Options(options.mode, current, *options[2:])
    if options.gpu != current and options.gpu >= (count := torch.cuda.device_count()):
        raise ValueError(f"{op}: device must be one of {count} GPUs, got 'cuda:{options.gpu}'")
    return options


def _parse(op: str, *arguments: object) -> Options:
    mode, device, oriented, backend, max_pixels, max_scans, partial = arguments
    if backend not in BACKENDS:
        raise ValueError(f"{op}: backend must be one of {BACKENDS}, got {backend!r}")
    return Options(
        _parse_mode(op, mode),
        _parse_device(op, device),
        _parse_flag(op, "apply_exif_orientation", oriented),
        BACKENDS.index(backend),
        _parse_limit(op, "max_pixels", max_pixels, 2**63 - 1),
        _parse_limit(op, "max_scans", max_scans, 2**31 - 1),
        _parse_flag(op, "partial", partial),
    )


_parse_once = functools.lru_cache(maxsize=64, typed=True)(_parse)


def _parse_mode(op: str, mode: object) -> int:
    name = mode.name if isinstance(mode, enum.Enum) else mode
    if not isinstance(name, str):
        raise TypeError(f"{op}: mode must be a string or an ImageReadMode, got {mode!r}")
    if name.upper() not in _MODES:
        raise ValueError(f"{op}: mode must be one of {_MODES}, got {name!r}")
    return _MODES.index(name.upper())


def _parse_device(op: str, device: object) -> int:
    message = f"{op}: device must be the CPU or a CUDA device, got {device!r}"
    if not isinstance(device, Device) or isinstance(device, bool):
        raise TypeError(message)
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise ValueError(message) from None
    if parsed.type == "cpu":
        return CPU
    index: int | None = parsed.index
    if parsed.type != "cuda" or (index is not None and index < 0):
        raise ValueError(message)
    return CURRENT_GPU if index is None else index


def _parse_flag(op: str, name: str, flag: object) -> bool:
    if not isinstance(flag, int):
        raise TypeError(f"{op}: {name} must be a bool, got {flag!r}")
    return bool(flag)


def _parse_limit(op: str, name: str, limit: object, unlimited: int) -> int:
    if limit is None:
        return unlimited
    if not isinstance(limit, int) or isinstance(limit, bool):
        raise TypeError(f"{op}: {name} must be an int or None, got {limit!r}")
    if limit < 1:
        raise ValueError(f"{op}: {name} must be at least 1, got {limit}")
    return min(limit, unlimited)
