"""Compiling ahead of time."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence

import torch

from torchkeel._native import call, ops

from ._contents import Entry, entries, folder, why_not_writable

FAMILIES = ("attention", "image", "rnn", "sparse")
_STANDARD_ERROR = 2


def fill(
    command: Sequence[str] | None = None, *, families: Sequence[str] | None = None
) -> list[Entry]:
    """Runs a process that may compile into the cache, and returns the entries that it added.

    Args:
        command: A program and its arguments. Its output goes to standard error.
        families: Whose common kernels to compile on the GPU, in place of a command. By default all.

    Raises:
        subprocess.CalledProcessError: The process failed. What it had compiled stays.
    """
    if command is None:
        command = _common_calls(FAMILIES if families is None else families)
    elif families is not None:
        raise ValueError("cache.fill: give a command or families, not both")
    elif isinstance(command, str) or not command:
        raise ValueError(f"cache.fill: command must be a list of words, got {command!r}")
    variables = {
        "TORCHKEEL_CACHE_DIR": os.path.abspath(folder() or ""),  # The command may change folder.
        "TORCHKEEL_NO_COMPILE": "0",
    }
    environment = os.environ | variables
    return _added_by(
        lambda: subprocess.run(command, env=environment, stdout=_STANDARD_ERROR, check=True)
    )


def recompile(source: str | os.PathLike[str]) -> list[Entry]:
    """Compiles the kernels of the cache in `source` with this NVRTC, which needs no GPU.

    `source` must have been filled by this build of torchkeel. Returns the entries that were added.
    """
    return _added_by(lambda: call(ops._recompile_kernels, os.fsencode(source)))


def _common_calls(families: Sequence[str]) -> list[str]:
    if not families or not set(families) <= set(FAMILIES):
        raise ValueError(f"cache.fill: families must be some of {FAMILIES}, got {families!r}")
    if not (torch.version.cuda and torch.cuda.is_available()):
        raise RuntimeError(
            "cache.fill: the common kernels depend on the GPU, and PyTorch sees no NVIDIA GPU. "
            "Without one, recompile a cache that was filled elsewhere (`fill --from FOLDER`)"
        )
    return [sys.executable, "-m", "torchkeel.cache._common_calls", *families]


def _added_by(work: Callable[[], object]) -> list[Entry]:
    _require_room()
    before = {entry.file for entry in entries() if entry.state == "ready"}
    work()
    _require_room()  # A compile goes on without a word when its entry cannot be written.
    return [entry for entry in entries() if entry.state == "ready" and entry.file not in before]


def _require_room() -> None:
    if why := why_not_writable():
        raise RuntimeError(f"torchkeel: cannot fill the kernel cache: {why}")
