"""What `torchkeel bench sparse` runs, and on which inputs."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

_Copy = TypeVar("_Copy")

SUITES = ("linear", "bandwidth", "memory")
CACHE_OVERFLOW = 3  # Rotated tensors together fill the last cache this many times.
MAX_COPIES = 64  # Only tensors far smaller than a language model's weights would need more.


class Shape(NamedTuple):
    out_features: int
    in_features: int

    def __str__(self) -> str:
        return f"{self.out_features}x{self.in_features}"


@dataclass(frozen=True)
class Settings:
    device: str
    dtype: torch.dtype  # Of the activations, the outputs and the dense layer.
    shapes: tuple[Shape, ...]
    tokens: tuple[int, ...]
    suites: tuple[str, ...]
    bandwidth_size: int = 8192
    repeats: int = 8  # Even, so that both orders of the contenders count equally.
    peers: bool = True


LLAMA_3_8B = (Shape(6144, 4096), Shape(4096, 4096), Shape(28672, 4096), Shape(4096, 14336))
REFERENCE_SETTINGS = {
    "cuda": Settings("cuda", torch.bfloat16, LLAMA_3_8B, (1, 16, 128, 1024, 8192), SUITES),
    "cpu": Settings("cpu", torch.float32, LLAMA_3_8B[-1:], (1,), ("linear", "memory")),
}


def random_input(tokens: int, in_features: int, settings: Settings) -> Tensor:
    generator = torch.Generator(settings.device).manual_seed(0)
    size = (tokens, in_features)
    return torch.randn(size, generator=generator, dtype=settings.dtype, device=settings.device)


def random_weight(shape: Shape, settings: Settings) -> Tensor:
    """Normal values at two random places of each four."""
    device = settings.device
    generator = torch.Generator(device).manual_seed(1)
    pairs = itertools.combinations(range(4), 2)
    patterns = torch.tensor([[i not in pair for i in range(4)] for pair in pairs], device=device)
    groups = (shape.out_features, math.ceil(shape.in_features / 4))
    choices = torch.randint(len(patterns), groups, generator=generator, device=device)
    pruned = patterns[choices].flatten(1)[:, : shape.in_features]
    weight = torch.randn(shape, generator=generator, dtype=settings.dtype, device=device)
    return weight.mul_(shape.in_features**-0.5).masked_fill_(pruned, 0)


def rotation(make_copy: Callable[[], _Copy], bytes_each: int, device: str) -> list[_Copy]:
    """So many copies that each has left the cache before its next use."""
    count = math.ceil(CACHE_OVERFLOW * _last_cache_bytes(device) / bytes_each)
    return [make_copy() for _ in range(min(count, MAX_COPIES))]


def _last_cache_bytes(device: str) -> int:
    if device == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(file.read_text().rstrip("K\n")) * 2**10 for file in files), default=2**26)
