"""Each way to get from files in host memory to finished RGB tensors."""

import functools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torchkeel.image import decode_jpeg


class Contender(NamedTuple):
    decode: Callable[[list[Tensor]], Sequence[Tensor]]
    device: str
    is_exact: bool = False  # Whether it promises libjpeg-turbo's pixels.


def _ours(device: str, backend: str) -> Contender:
    def decode(files: list[Tensor]) -> list[Tensor]:
        return decode_jpeg(files, "RGB", device, backend=backend)

    return Contender(decode, device, is_exact=backend == "auto")


def _torchvision(device: str) -> Contender:
    return Contender(functools.partial(_torchvision_decoder(), device=torch.device(device)), device)


def _torchvision_in_threads(files: list[Tensor]) -> list[Tensor]:
    """Its list call uses one core, but it releases the GIL."""
    return list(_pool(torch.get_num_threads()).map(_torchvision_decoder(), files))


@functools.cache
def _torchvision_decoder() -> Callable[..., Any]:
    from torchvision.io import ImageReadMode, decode_jpeg  # type: ignore[import-untyped]

    warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchvision")
    return cast(Callable[..., Any], functools.partial(decode_jpeg, mode=ImageReadMode.RGB))


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "gpu": lambda: _ours("cuda", "auto"),
    "nvjpeg": lambda: _ours("cuda", "nvjpeg"),
    "torchvision_gpu": lambda: _torchvision("cuda"),
    "cpu": lambda: _ours("cpu", "auto"),
    "torchvision_threads": lambda: Contender(_torchvision_in_threads, "cpu"),
    "torchvision_list": lambda: _torchvision("cpu"),
}
# Each peer, and ours on the same device.
RIVALS = {"torchvision_gpu": "gpu", "torchvision_threads": "cpu", "torchvision_list": "cpu"}
