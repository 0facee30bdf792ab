"""The sizes that `torchkeel bench attention` is given, from which every suite derives its own."""

from dataclasses import dataclass

import torch

from torchkeel.testing.attention.oracle import Inputs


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
    head_dims: tuple[int, ...] = (64, 128, 256)  # Of `cudnn-shapes`, as are the next.
    lengths: tuple[int, ...] = ()
    suites: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()
    workers: int | None = None

    def random_inputs(self, *shapes: tuple[int, ...], trains: bool = True) -> Inputs:
        """`shapes` are those of the query, key, value and output, if not these settings' own."""
        generator = torch.Generator(self.device).manual_seed(0)
        *operands, grad_output = (
            torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)
            for shape in shapes or [(self.batch, self.heads, self.length, self.head_dim)] * 4
        )
        query, key, value = (operand.requires_grad_(trains) for operand in operands)
        return Inputs(query, key, value, grad_output)


REFERENCE_SETTINGS = {
    "cuda": Settings("cuda", torch.bfloat16, batch=4, heads=32, length=8192, head_dim=128),
    "cpu": Settings("cpu", torch.float32, batch=1, heads=8, length=2048, head_dim=64),
}
