"""What `explain` returns. Tiles and pictures are worked out on the CPU, when first asked for."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._arguments import checked_size

from ._block_lists import EMPTY, PARTIAL, block_count
from ._pictures import as_lines, as_png

_TILE_SIZES = {"cpu": (64, 64), "sm80": (128, 64), "sm90": (128, 128)}


class Call(NamedTuple):
    """All that decides which pairs a call keeps."""

    program: str
    captures: list[Tensor]
    shape: tuple[int, int, int, int]  # Batch, heads, queries and keys.
    block_states: Tensor | None
    block_size: tuple[int, int]

    def survey(self, batch: int, heads: int, tile: tuple[int, int], *, exact: bool) -> Tensor:
        """The state of each tile of the first `batch` sequences and `heads` heads."""
        lengths, states = self.shape[2:], self.block_states
        size = batch, heads, *map(block_count, lengths, tile)
        tiles = torch.empty(size, dtype=torch.uint8, device="cpu")
        _native.call(
            _native.ops._survey_tiles_into.default,
            self.program,
            [capture.detach().cpu() for capture in self.captures],
            None if states is None else states[:batch, :heads].cpu().contiguous(),
            *self.block_size,
            *lengths,
            exact,
            *tile,
            tiles,
        )
        return tiles


@dataclass(frozen=True)
class Explanation:
    """What a call would run: the `backend`, the simplified `program`, and the tiles."""

    backend: str
    program: str
    _call: Call = field(default=Call("", [], (0, 0, 0, 0), None, (0, 0)), compare=False, repr=False)
    decodes: bool = False  # Whether the kernels of `decode` run the forward pass.

    @property
    def tile_size(self) -> tuple[int, int]:
        """The queries and the keys of one of the back end's tiles."""
        return _TILE_SIZES[self.backend.partition("/")[0]]

    @cached_property
    def tiles(self) -> Tensor:
        """What range analysis makes of each tile: 0 is skipped, 1 is masked and 2 is kept whole.

        It is `[batch, heads, query tiles, key tiles]`, with a size of 1 where all are alike.
        """
        batch, heads = self._distinct()
        return self._call.survey(batch, heads, self.tile_size, exact=False)

    @property
    def tiles_kept(self) -> float:
        """The share of the tiles that range analysis cannot skip, from 0 to 1."""
        return int(torch.count_nonzero(self.tiles)) / max(self.tiles.numel(), 1)

    def picture(self, size: int = 32, *, batch: int = 0, head: int = 0) -> str:
        """The mask in at most `size` cells each way, shaded where some or all pairs are kept."""
        cells = self._cells(size, batch, head)
        edge = "──" * cells.size(1)
        return "\n".join([f"┌{edge}┐", *[f"│{line}│" for line in as_lines(cells)], f"└{edge}┘"])

    def save_png(
        self, path: str | os.PathLike[str], size: int = 512, *, batch: int = 0, head: int = 0
    ) -> None:
        """Writes the picture, at most `size` pixels each way."""
        cells = self._cells(size, batch, head)
        zoom = size // max(cells.shape)
        Path(path).write_bytes(as_png(cells.repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)))

    def __str__(self) -> str:
        kernels = ", with the decoding kernels for the forward pass" if self.decodes else ""
        text = f"back end: {self.backend}{kernels}\n{self.program}"
        if 0 in self._call.shape:
            return text
        masked = int(torch.count_nonzero(self.tiles == PARTIAL)) / self.tiles.numel()
        rows, columns = self.tile_size
        text += f"\ntiles of {rows} x {columns}: {self.tiles_kept:.1%} kept, {masked:.1%} masked"
        return f"{text}\n{self.picture(16)}" if masked or EMPTY in self.tiles else text

    def _distinct(self) -> list[int]:
        """The batch size and the number of heads, or 1 for each that the call treats alike."""
        states = self._call.block_states
        return [
            size
            if re.search(rf"\b{name}\b", self.program)
            or (states is not None and states.size(dim) > 1)
            else min(size, 1)
            for dim, (name, size) in enumerate(zip("bh", self._call.shape, strict=False))
        ]

    def _cells(self, size: int, batch: int, head: int) -> Tensor:
        shape = self._call.shape
        if checked_size("explain", "size", size) == 0 or 0 in shape:
            raise ValueError(f"explain: a picture must not be empty, got size {size} for {shape}")
        for name, index, count in (("batch", batch, shape[0]), ("head", head, shape[1])):
            if checked_size("explain", name, index) >= count:
                raise IndexError(f"explain: {name} must be below {count}, got {index}")
        batches, heads = self._distinct()
        cell = block_count(shape[2], size), block_count(shape[3], size)
        states = self._call.survey(min(batch + 1, batches), min(head + 1, heads), cell, exact=True)
        return states[-1, -1]
