"""Reads a batch of paths on native threads, into memory that later batches use again."""

import contextlib
import ctypes
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from torchkeel import _native

from ._inputs import Files

Buffer = npt.NDArray[np.uint8]

_NOT_READ = -1  # As in src/jpeg/read_files.h.
# A larger file may be a video, so its first bytes are looked at before it is read.
_LARGEST_FILE = 2**25


class Reader:
    """Any thread may call it."""

    def __init__(self, op: str, threads: int) -> None:
        self._op = op
        self._threads = threads
        self._spare: list[Buffer] = []  # New pages would cost more than the reading does.

    def read(self, sources: Sequence[Any]) -> Files:
        if not all(issubclass(kind, str | os.PathLike) for kind in set(map(type, sources))):
            return Files(self._op, sources)
        try:
            paths = list(map(os.fspath, sources))
            names = os.fsencode("\0".join(paths)).split(b"\0")
        except (TypeError, UnicodeError):
            names = []
        if len(names) != len(sources):  # Some path is odd, and `Files` will say how.
            return Files(self._op, sources)

        count = len(names)
        pointers = (ctypes.c_char_p * count)()
        pointers[:] = names  # type: ignore[assignment]
        address, sizes = ctypes.addressof(pointers), np.empty(count, np.int64)
        _native.call(_native.ops._find_file_sizes, address, sizes.ctypes.data, count, self._threads)
        sizes[sizes > _LARGEST_FILE] = _NOT_READ
        rooms = sizes + 1
        buffer = self._take(int(rooms.sum()))
        targets = buffer.ctypes.data + rooms.cumsum() - rooms
        arrays = address, targets.ctypes.data, sizes.ctypes.data
        _native.call(_native.ops._read_files, *arrays, count, self._threads)
        return _ReadFiles(self._op, paths, buffer, targets, sizes)

    def recycle(self, files: Files) -> None:
        """From here on, only the files' names may be used."""
        if isinstance(files, _ReadFiles):
            self._spare.append(files.buffer)

    def _take(self, size: int) -> Buffer:
        with contextlib.suppress(IndexError):
            if len(buffer := self._spare.pop()) >= size:
                return buffer
        try:
            return np.empty(size + size // 4, np.uint8)  # The next batch may be a little larger.
        except MemoryError:
            message = f"torchkeel: out of memory: could not read {size} bytes of files"
            raise torch.OutOfMemoryError(message) from None


class _ReadFiles(Files):
    """Files in a buffer. Those that did not get there are read in the usual way."""

    __slots__ = ("buffer",)

    def __init__(
        self,
        op: str,
        paths: list[str],
        buffer: Buffer,
        addresses: npt.NDArray[np.int64],
        sizes: npt.NDArray[np.int64],
    ) -> None:
        left = np.flatnonzero(sizes == _NOT_READ).tolist()
        others = Files(op, [paths[index] for index in left])
        for place, index in enumerate(left):
            addresses[index], sizes[index] = others.extent(place)
        self.buffer = buffer
        self.count = len(paths)
        self.paths = dict(enumerate(paths))
        self.unreadable = {left[place]: error for place, error in others.unreadable.items()}
        self._owners = [others, addresses, sizes]
        self._arrays = addresses.ctypes.data, sizes.ctypes.data
