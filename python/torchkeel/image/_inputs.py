"""Finds the address and size of each file in host memory, copying only what has to be."""

import copy
import ctypes
import functools
import io
import os
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchkeel._internals import is_func_wrapper

Source = bytes | bytearray | memoryview | str | os.PathLike[str] | Tensor | npt.NDArray[np.uint8]

_START_OF_IMAGE = b"\xff\xd8"
_HEAD_BYTES = 4096
_ENTRY_BYTES = 8  # Of an address, and of a size.


class Files:
    """A batch as the native operators take it. Its addresses are good for as long as it lives."""

    __slots__ = ("_arrays", "_owners", "count", "paths", "unreadable")

    def __init__(self, op: str, sources: Sequence[object]) -> None:
        self.paths: dict[int, str] = {}
        self.unreadable: dict[int, Exception] = {}  # These stand in the batch as empty files.
        self._owners: list[object] = list(sources)
        self.count = len(self._owners)
        pointers: list[Any] = []  # Addresses, or `bytes`, whose address ctypes takes by itself.
        sizes = []
        # The GPU waits for this loop, so the two usual kinds of source make no call of ours.
        for index, source in enumerate(self._owners):
            if type(source) is bytes:
                pointers.append(source)
                sizes.append(len(source))
                continue
            try:
                if (
                    type(source) is Tensor
                    and source.dtype is torch.uint8
                    and source.is_cpu
                    and source.stride() == (1,)
                    and (address := source.data_ptr())
                ):
                    pointers.append(address)
                    sizes.append(source.numel())
                    continue
            except RuntimeError:  # It has no strides or no storage, which `_locate` explains.
                pass
            self._owners[index], pointer, size = self._locate(op, index, source)
            pointers.append(pointer)
            sizes.append(size)
        lengths = array("Q", sizes)
        addresses = _pointer_array(self.count)()
        addresses[:] = pointers
        self._owners += addresses, lengths
        self._arrays = ctypes.addressof(addresses), lengths.buffer_info()[0]

    def arrays(self) -> tuple[int, int]:
        """The addresses of the array of addresses and of the array of sizes."""
        return self._arrays

    def part(self, run: slice) -> "Files":
        """A run of the files for the native operators. It does not know their names."""
        part = copy.copy(self)
        part.paths, part.unreadable, part.count = {}, {}, run.stop - run.start
        part._arrays = self._entries(run.start)
        return part

    def extent(self, index: int) -> tuple[int, int]:
        """A file's address and size."""
        address, size = map(ctypes.c_uint64.from_address, self._entries(index))
        return address.value, size.value

    def content(self, index: int, most: int = 2**31 - 1) -> bytes:
        """A copy. Of a path that is not a JPEG file, only the start may have been read."""
        address, size = self.extent(index)
        return ctypes.string_at(address, min(size, most))

    def _entries(self, index: int) -> tuple[int, int]:
        addresses, sizes = self._arrays
        return addresses + index * _ENTRY_BYTES, sizes + index * _ENTRY_BYTES

    def _locate(self, op: str, index: int, source: object) -> tuple[object, bytes | int, int]:
        """What owns a file's bytes, where they are, and their number."""
        if isinstance(source, Tensor):
            tensor = _host_tensor(op, index, source)
            return tensor, tensor.data_ptr(), tensor.numel()
        if isinstance(source, str | os.PathLike):
            content = self._read(index, source)
            return content, content, len(content)
        buffer = _host_buffer(op, index, source)
        return buffer, buffer.ctypes.data, buffer.size

    def _read(self, index: int, path: str | os.PathLike[str]) -> bytes:
        self.paths[index] = os.fsdecode(path)
        try:
            with open(path, "rb", buffering=0) as file:
                return _read_if_jpeg(file)
        except (OSError, ValueError) as error:
            # Its traceback would hold the whole batch in a reference cycle.
            self.unreadable[index] = error.with_traceback(None)
            return b""
        except MemoryError:
            message = f"torchkeel: out of memory: could not read {self.paths[index]}"
            raise torch.OutOfMemoryError(message) from None


def _read_if_jpeg(file: io.FileIO) -> bytes:
    """Of any other file, which may be a video of gigabytes, only enough to say what it is."""
    head = file.read(_HEAD_BYTES)
    if not _START_OF_IMAGE.startswith(head[:2]):  # A pipe may give a single byte.
        return head
    if not file.seekable():
        return head + file.readall()
    file.seek(-len(head), os.SEEK_CUR)  # Joining the two would hold the file twice.
    return file.readall()


@functools.lru_cache(maxsize=16)  # ctypes forgets a type when its last array goes.
def _pointer_array(count: int) -> type[ctypes.Array[ctypes.c_char_p]]:
    return ctypes.c_char_p * count


def _host_tensor(op: str, index: int, tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        raise ValueError(f"{op}: file {index} must be one file, got a nested tensor: unbind it")
    if is_func_wrapper(tensor):
        raise NotImplementedError(f"{op}: torch.func transforms are not implemented")
    if tensor.dtype is not torch.uint8 or tensor.dim() != 1:
        raise ValueError(
            f"{op}: file {index} must be a 1-dimensional uint8 tensor, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    if not _holds_its_bytes(tensor):
        raise ValueError(
            f"{op}: file {index} must be a dense tensor that holds its bytes, "
            f"got a {type(tensor).__name__} of layout {tensor.layout} on {tensor.device}"
        )
    return tensor if tensor.is_cpu and tensor.is_contiguous() else tensor.contiguous().cpu()


def _holds_its_bytes(tensor: Tensor) -> bool:
    """Sparse, fake and distributed tensors have nothing to point at, nor has a freed one."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout is not torch.strided or tensor.is_meta:
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0


def _host_buffer(op: str, index: int, source: Any) -> npt.NDArray[np.uint8]:
    try:
        view = memoryview(source)
    except TypeError:
        raise TypeError(
            f"{op}: file {index} must be bytes, a path or a uint8 tensor, "
            f"got {type(source).__name__}"
        ) from None
    if view.itemsize != 1 or view.ndim != 1:
        raise ValueError(
            f"{op}: file {index} must be a 1-dimensional buffer of bytes, "
            f"got items of {view.itemsize} bytes in shape {view.shape}"
        )
    return np.frombuffer(view if view.contiguous else view.tobytes(), np.uint8)
