"""The questions that start CUDA or HIP. The C++ layer caches their answers."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchkeel import _native

DeviceLike = int | str | torch.device

_HOST = -1  # As in include/keel/topology.h.


class Transfer(NamedTuple):
    """The speed of copies from `source` to `destination`. None is the host's pinned memory."""

    source: int | None
    destination: int | None
    through_host: bool  # Between two GPUs with no peer access.
    bytes_per_second: float
    latency_seconds: float  # To queue a copy of a few bytes and see it finish.


def device_count() -> int:
    """How many devices CUDA or HIP sees, whichever build of torch this is."""
    return int(_native.call(_native.ops._count_gpus))


def can_access_peer(device: DeviceLike, peer: DeviceLike, *, verify: bool = False) -> bool:
    """Whether `device` can read and write the memory of `peer`. If not, `why_not_peer` says why.

    Args:
        verify: Also copy a pattern both ways and compare it. A pair that fails is reported as
            inaccessible from then on, with or without `verify`.
    """
    return why_not_peer(device, peer, verify=verify) is None


def why_not_peer(device: DeviceLike, peer: DeviceLike, *, verify: bool = False) -> str | None:
    """Why `can_access_peer` is false, or None if it is true."""
    indices = _indices("can_access_peer", device=device, peer=peer)
    return _reason(_native.ops._why_not_peer, *indices, bool(verify))


def peer_obstacles(*, verify: bool = False) -> list[list[str | None]]:
    """`why_not_peer` for every `[device][peer]`. Verifying is faster than pair by pair."""
    matrix: list[list[str | None]] = _json(_native.ops._peer_matrix, bool(verify))
    return matrix


def enable_peer_access(device: DeviceLike, peer: DeviceLike) -> None:
    """Lets `device` address the memory of `peer`. It may be enabled already.

    Raises:
        RuntimeError: With the reason, if it cannot be enabled.
    """
    indices = _indices("enable_peer_access", device=device, peer=peer)
    _native.call(_native.ops._enable_peer_access, *indices)


def fabric_supported(device: DeviceLike) -> bool:
    """Whether this process can allocate, export and import the device's memory by fabric handle."""
    return why_not_fabric(device) is None


def why_not_fabric(device: DeviceLike) -> str | None:
    """Why `fabric_supported` is false, or None if it is true."""
    return _reason(_native.ops._why_not_fabric, *_indices("fabric_supported", device=device))


def measure() -> list[Transfer]:
    """Times copies between each two devices, within each, and between each and the host."""
    return [
        Transfer(None if source == _HOST else source, None if end == _HOST else end, *figures)
        for source, end, *figures in _json(_native.ops._measure_transfers)
    ]


def _reason(query: Callable[..., Any], *arguments: object) -> str | None:
    text = _native.call(query, *arguments)
    return None if text is None else _native.bytes_of(text).decode(errors="replace")


def _json(query: Callable[..., Any], *arguments: object) -> Any:
    return _native.load_json(_native.call(query, *arguments))


def _indices(op: str, **devices: DeviceLike) -> list[int]:
    return [_index(op, name, device) for name, device in devices.items()]


def _index(op: str, name: str, device: DeviceLike) -> int:
    if isinstance(device, str | torch.device):
        # Not through torch.device, which wraps a large index round.
        kind, _, digits = str(device).partition(":")
        if kind != "cuda" or not digits.isdecimal():
            raise ValueError(f"{op}: {name} must be a GPU such as 'cuda:0', got {str(device)!r}")
        index = int(digits)
    elif isinstance(device, bool) or not hasattr(device, "__index__"):
        raise TypeError(f"{op}: {name} must be an index or a device, got {device!r}")
    else:
        index = operator.index(device)
    if index.bit_length() > 63:  # An operator could not take it.
        raise ValueError(f"{op}: {name} must be in [0, {device_count()}), got {index}")
    return index
