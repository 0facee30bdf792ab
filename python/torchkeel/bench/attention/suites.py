"""What `torchkeel bench attention` can run, and on which inputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torchkeel.bench.attention import workloads
from torchkeel.bench.attention.oracle import Inputs
from torchkeel.bench.attention.workloads import (
    MASKS,
    WORKLOADS,
    Workload,
    alibi,
    causal,
    score_form,
)


@dataclass(frozen=True)
class Settings:
    device: str
    dtype: torch.dtype
    batch: int
    heads: int
    length: int
    head_dim: int
    repeats: int = 7
    peers: bool = True
    autotune: bool = False

    def random_inputs(self) -> Inputs:
        """The query, the key and the value require gradients."""
        generator = torch.Generator(self.device).manual_seed(0)
        shape = (self.batch, self.heads, self.length, self.head_dim)
        query, key, value, grad_output = (
            torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)
            for _ in range(4)
        )
        return Inputs(
            query.requires_grad_(), key.requires_grad_(), value.requires_grad_(), grad_output
        )

    @property
    def tensor_bytes(self) -> int:
        return self.batch * self.heads * self.length * self.head_dim * self.dtype.itemsize


REFERENCE_SETTINGS = {
    "cuda": Settings("cuda", torch.bfloat16, batch=4, heads=32, length=8192, head_dim=128),
    "cpu": Settings("cpu", torch.float32, batch=1, heads=8, length=2048, head_dim=64),
}


class Recipe(NamedTuple):
    """A workload that captures tensors, whose sizes and device follow the settings."""

    name: str
    make: Callable[[Settings], Workload]


@dataclass(frozen=True)
class Suite:
    title: str
    peer: str
    workloads: tuple[Workload | Recipe, ...]
    # Whether masks reach both sides as block masks. If not, ours is given `mask_mod=`.
    block_masks: bool = False
    peer_needs_gpu: bool = True
    # Whether each workload runs at several head dimensions and lengths.
    sweeps_shapes: bool = False
    # The workloads for which the peer gets the fastest of `FLEX_TUNINGS`.
    tuned: tuple[str, ...] = ()
    # The value of TORCHKEEL_BACKEND for its workers, unless the user has set it to sm89.
    backend: str | None = None


def _backward_tiles(streamed: int, held: int, stages: int, warps: int) -> dict[str, int]:
    """Flex's block holds keys and streams queries for dK and dV, and does the reverse for dQ."""
    sizes = {"BLOCK_M1": streamed, "BLOCK_N1": held, "BLOCK_M2": held, "BLOCK_N2": streamed}
    options = {**sizes, "num_stages": stages, "num_warps": warps}
    return {f"bwd_{name}": value for name, value in options.items()}


# Flex's `kernel_options`. It stages a tile of a bias in shared memory, which its default backward
# pass on Hopper has no room for. The others need less, from the nearest to that default onwards.
FLEX_TUNINGS: tuple[dict[str, int], ...] = (
    {},
    _backward_tiles(64, 128, stages=2, warps=8),
    _backward_tiles(32, 128, stages=3, warps=8),
    _backward_tiles(64, 64, stages=1, warps=4),
    _backward_tiles(32, 64, stages=3, warps=4),
)


_PLAIN = (Workload("no_mask"), Workload("causal", mask_mod=causal))
_CAPTURING = (
    Recipe("packed_documents", lambda s: workloads.packed_documents(s.batch, s.length, s.device)),
    Recipe(
        "learned_relative_bias",
        lambda s: workloads.learned_relative_bias(s.heads, s.length, s.device),
    ),
)

SUITES = {
    "cudnn": Suite("No mask and causal", "cuDNN", _PLAIN),
    "flex": Suite("Modifications, with block masks", "flex", WORKLOADS, block_masks=True),
    "score-form": Suite(
        "Masks in score form",
        peer="flex",
        workloads=tuple(Workload(w.name, score_form(w.mask_mod)) for w in MASKS if w.mask_mod),
    ),
    "captures": Suite(
        "Captured tensors, with block masks",
        peer="flex",
        workloads=_CAPTURING,
        block_masks=True,
        tuned=("learned_relative_bias",),
    ),
    "cudnn-shapes": Suite(
        "No mask and causal, by head dimension and length", "cuDNN", _PLAIN, sweeps_shapes=True
    ),
    "flash": Suite("No mask and causal, on the sm80 back end", "FA2", _PLAIN, backend="sm80"),
    "sdpa": Suite(
        "Causal ALiBi, which the peer gets as a bias tensor",
        peer="SDPA",
        workloads=(Workload("causal_alibi", alibi, causal),),
        peer_needs_gpu=False,
    ),
}

# Measurements with no choice of workload, in the order in which they run.
PROBES = ("cold-start", "disk-start", "compiles", "memory", "decoding", "block-mask", "host-time")

DEFAULT_SUITES = {
    "cuda": ("cudnn", "flex", "score-form", "cudnn-shapes", "flash", "captures", *PROBES),
    "cpu": ("sdpa", "cold-start", "memory"),
}


class Shape(NamedTuple):
    head_dim: int
    length: int


@dataclass(frozen=True)
class Case:
    """A workload of a suite. It holds names so that it can be sent to another process."""

    suite_name: str
    workload_name: str
    shape: Shape | None = None
    kernel_options: tuple[tuple[str, int], ...] = ()  # The peer's.

    @property
    def suite(self) -> Suite:
        return SUITES[self.suite_name]

    @property
    def label(self) -> str:
        if self.shape is None:
            return self.workload_name
        return f"{self.workload_name} {self.shape.head_dim} x {self.shape.length}"

    def __str__(self) -> str:
        return f"{self.suite_name}/{self.label}"

    def trials(self, settings: Settings) -> list["Case"]:
        """This case for each of the peer's tunings. As cases of their own, they compile at once."""
        if self.workload_name not in self.suite.tuned or not settings.peers or settings.autotune:
            return [self]
        return [replace(self, kernel_options=tuple(tuning.items())) for tuning in FLEX_TUNINGS]

    def fit(self, settings: Settings) -> Settings:
        """The settings at this case's shape, with as many tokens and as many features of each."""
        if self.shape is None:
            return settings
        head_dim, length = self.shape
        batch = max(1, settings.batch * settings.length // length)
        heads = max(1, settings.heads * settings.head_dim // head_dim)
        return replace(settings, batch=batch, heads=heads, length=length, head_dim=head_dim)


@functools.cache
def workload_of(case: Case, settings: Settings) -> Workload:
    """Cached, so that both sides and the oracle capture the same tensors."""
    found = next(w for w in case.suite.workloads if w.name == case.workload_name)
    return found.make(settings) if isinstance(found, Recipe) else found
