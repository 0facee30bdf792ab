"""Draws a matrix of block states as text or as a PNG."""

import struct
import zlib

import torch
from torch import Tensor

from ._block_lists import EMPTY, FULL, PARTIAL, block_count

_SHADES = {EMPTY: "  ", PARTIAL: "░░", FULL: "██"}  # Two characters are about square.
_COLOURS = {EMPTY: (240, 240, 240), PARTIAL: (130, 175, 220), FULL: (20, 65, 125)}


def as_lines(states: Tensor) -> list[str]:
    return ["".join(_SHADES[state] for state in row) for row in states.tolist()]


def pooled(kept: Tensor, rows: int, columns: int) -> Tensor:
    """The states of at most `rows` by `columns` equal groups of a bool matrix's elements."""
    if kept.numel() == 0:
        return kept.to(torch.uint8)
    group = block_count(kept.size(0), rows), block_count(kept.size(1), columns)
    both = torch.stack([kept, ~kept]).float()
    some_kept, some_not = torch.nn.functional.max_pool2d(both, group, ceil_mode=True).bool()
    return torch.where(some_kept, torch.where(some_not, PARTIAL, FULL), EMPTY)


def as_png(states: Tensor) -> bytes:
    """A pixel for each state, which is its index in the palette."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        checked = kind + data
        return struct.pack(">I", len(data)) + checked + struct.pack(">I", zlib.crc32(checked))

    height, width = states.shape
    bits, has_palette = 8, 3
    rows = torch.nn.functional.pad(states, (1, 0))  # Each starts with its filter, 0 for none.
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBB3x", width, height, bits, has_palette))
        + chunk(b"PLTE", bytes(part for state in sorted(_COLOURS) for part in _COLOURS[state]))
        + chunk(b"IDAT", zlib.compress(rows.numpy().tobytes()))
        + chunk(b"IEND", b"")
    )
