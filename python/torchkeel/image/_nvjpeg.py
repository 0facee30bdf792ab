"""Finds the nvJPEG that a Python package brought, which the system's loader does not see."""

import functools

import torch

from torchkeel import _native

from ._options import BACKENDS

BACKEND = BACKENDS.index("nvjpeg")


def find_library(cuda_version: str) -> str:
    """The path of a copy for this version of CUDA, or else its soname."""
    major = cuda_version.partition(".")[0]
    soname = f"libnvjpeg.so.{major}"
    return (
        _native.find_packaged(f"nvidia/cu{major}/lib/{soname}", f"nvidia/nvjpeg/lib/{soname}")
        or _native.find_packaged(f"torchvision.libs/libnvjpeg*.so.{major}*")
        or soname
    )


@functools.cache
def prefer_packaged_library() -> None:
    if _native.build_info().with_cuda and torch.version.cuda:
        _native.ops._prefer_nvjpeg(find_library(torch.version.cuda))
