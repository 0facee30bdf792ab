"""Loads the C++ extension, which registers its operators under `torch.ops.torchkeel`."""

import ctypes
import glob
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from torchkeel._internals import without_overrides

_Result = TypeVar("_Result")

LIBRARY_PATH = Path(__file__).with_name("libtorchkeel.so")
_OLDEST_TORCH = (2, 10)
_OUT_OF_MEMORY = "torchkeel: out of memory"  # Matches src/base/out_of_memory.h.
# These match bindings/torch/operators.h.
_MISTAKES = {"torchkeel: wrong argument: ": ValueError, "torchkeel: wrong index: ": IndexError}


class BuildInfo(NamedTuple):
    with_cuda: bool


class JitStatistics(NamedTuple):
    compiles: int
    disk_hits: int


def build_info() -> BuildInfo:
    """What this binary was built with."""
    return BuildInfo(with_cuda=ops._built_with_cuda())


def jit_statistics() -> JitStatistics:
    """How many GPU programs this process has compiled, and how many it read from the cache."""
    if not build_info().with_cuda:
        return JitStatistics(compiles=0, disk_hits=0)
    return JitStatistics(*ops._jit_statistics())


def kernel(name: str) -> Callable[..., Any]:
    """A private operator for `call`, by the shortest way. It takes only plain tensors."""
    return without_overrides(getattr(ops, name).default)


def call(operator: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls an operator. Its errors get back the types that the stable ABI drops."""
    if torch.version.hip:
        _refuse_amd_tensors(operator, arguments)
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if str(error).startswith(_OUT_OF_MEMORY):
            raise torch.OutOfMemoryError(str(error)) from None
        for mark, kind in _MISTAKES.items():
            if str(error).startswith(mark):
                raise kind(str(error).removeprefix(mark)) from None
        raise


def _refuse_amd_tensors(operator: Callable[..., object], arguments: tuple[object, ...]) -> None:
    """ROCm's tensors call their device "cuda" too, but only the JPEG operators can use them."""
    name = operator.__name__.removeprefix("_").removesuffix(".default").removesuffix("_into")
    if "jpeg" not in name and any(getattr(argument, "is_cuda", False) for argument in arguments):
        raise ValueError(
            f"{name}: tensors must be on the CPU or an NVIDIA GPU, got an AMD GPU "
            f"(this torch is built for ROCm {torch.version.hip})"
        )


def bytes_of(text: torch.Tensor) -> bytes:
    """Text that an operator returned through bindings/torch/text.h."""
    return ctypes.string_at(text.data_ptr(), text.numel())


def load_json(text: torch.Tensor) -> Any:
    return json.loads(bytes_of(text))


def find_packaged(*patterns: str) -> str | None:
    """A file that a Python package installed, where the system's loader does not look."""
    for packages in (Path(torch.__file__).parents[1], *map(Path, sys.path)):
        for pattern in patterns:
            for path in glob.iglob(pattern, root_dir=packages):
                if os.path.isfile(packages / path):  # A link may have lost its target.
                    return str((packages / path).absolute())
    return None


def _nvrtc_of_torch(cuda_version: str) -> str:
    """The path of the NVRTC that pip installed with torch, or else the soname that torch needs."""
    major = cuda_version.partition(".")[0]
    soname = f"libnvrtc.so.{major}"
    patterns = f"nvidia/cu{major}/lib/{soname}", f"nvidia/cuda_nvrtc/lib/{soname}"
    return find_packaged(*patterns) or soname


def _load() -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise ImportError(f"torchkeel needs torch {oldest} or later, got {torch.__version__}")
    if not LIBRARY_PATH.exists():
        raise ImportError(
            f"torchkeel is not built: {LIBRARY_PATH} is missing. Install it with `pip install .`"
        )
    torch.ops.load_library(str(LIBRARY_PATH))  # type: ignore[no-untyped-call]


_load()
ops = torch.ops.torchkeel
if build_info().with_cuda and torch.version.cuda:
    ops._prefer_nvrtc(_nvrtc_of_torch(torch.version.cuda))
