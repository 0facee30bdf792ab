"""What the cache holds. A build for the CPU has no cache, which reads as an empty one."""

import os
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

from torch import Tensor

from torchkeel._native import build_info, bytes_of, call, load_json, ops

_PROBE_BYTES = 2**20  # More than most entries.


class Entry(NamedTuple):
    """One file. Its kernel, architecture and compiler are empty if it could not be read."""

    file: str
    state: Literal["ready", "stale", "untrusted", "damaged", "unreadable", "unfinished", "absent"]
    kernel: str
    architecture: str
    compiler: str
    bytes: int
    last_used: float  # In seconds, like `time.time()`.


def folder() -> Path | None:
    """Where kernels are kept. None in a build for the CPU, or if there is no home folder."""
    name = bytes_of(call(ops._kernel_cache_folder)) if build_info().with_cuda else b""
    return Path(os.fsdecode(name)) if name else None


def entries() -> list[Entry]:
    """Checks every entry. The most recently used come first."""
    return _entries_from(call(ops._list_kernel_cache)) if folder() else []


def clear(*, unusable: bool = False) -> list[Entry]:
    """Removes every entry, or with `unusable` those that are not ready, and returns them."""
    return _entries_from(call(ops._clear_kernel_cache, bool(unusable))) if folder() else []


def share() -> None:
    """Lets every user read the present entries. Others load only those that root owns."""
    if folder():
        call(ops._share_kernel_cache)


def is_compiling_forbidden() -> bool:
    return build_info().with_cuda and call(ops._is_compiling_forbidden)


def why_not_writable() -> str | None:
    """The first compile makes the folder, so until then its nearest parent is tried."""
    if (path := folder()) is None:
        return "there is no home folder" if build_info().with_cuda else "this build has no cache"
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
    try:
        with tempfile.TemporaryFile(dir=nearest) as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return f"{path} cannot be written ({error.strerror})"
    return None


def _entries_from(text: Tensor) -> list[Entry]:
    return [Entry(*row) for row in load_json(text)]
