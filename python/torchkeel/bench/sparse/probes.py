"""Measurements beside the product: the bandwidth of packing, and the memory that a layer holds."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchkeel import sparse
from torchkeel.bench.bandwidth import moving, rotation
from torchkeel.bench.case import Json, Probe, Run
from torchkeel.testing.footprint import kept_bytes
from torchkeel.testing.sparse import check_quantized, dense_layer, random_input, random_weight
from torchkeel.testing.tolerance import Mismatch


class Matrix:
    """What the operations of the bandwidth suite read."""

    def __init__(self, side: int, dtype: torch.dtype, device: str) -> None:
        self.dense = random_weight((side, side), dtype, device)
        self.sources = rotation(self.dense.clone, self.dense.nbytes, device)


def quantize_rows(matrix: Matrix) -> Run:
    check = functools.partial(check_quantized, matrix.dense)
    return _rotated(sparse.quantize_rows, matrix.sources, check)


def compress(matrix: Matrix) -> Run:
    weight = sparse.quantize_rows(matrix.dense)[0]

    def check(values: Tensor, meta: Tensor) -> None:
        if not sparse.decompress(values, meta, weight.shape[1]).float().equal(weight.float()):
            raise Mismatch("compress and decompress changed the weight")

    sources = rotation(weight.clone, weight.nbytes, weight.device.type)
    return _rotated(functools.partial(sparse.compress, check=False), sources, check)


def _rotated(
    operation: Callable[..., Any], sources: list[Tensor], check: Callable[..., Any]
) -> Run:
    """Each call keeps its latest output, since writes to one buffer might stay in the cache."""
    outputs: dict[int, object] = {}

    def call(i: int) -> object:
        outputs[i] = operation(sources[i])
        return outputs[i]

    calls = [functools.partial(call, i) for i in range(len(sources))]
    return moving([sources[0], *operation(sources[0])], calls, lambda x: check(*x) or {})


def memory(shape: tuple[int, int], dtype: torch.dtype, device: str) -> Json:
    """What a layer holds once it has run and the dense one is gone."""

    def used_layer() -> nn.Module:
        layer = sparse.SparseLinear.from_dense(dense_layer(random_weight(shape, dtype, device)))
        layer(random_input((1, shape[1]), dtype, device))
        return layer

    layer, (rows, columns) = used_layer(), shape
    if device == "cuda":
        held = kept_bytes(used_layer)  # Of a second layer: what is loaded once is not a layer's.
    else:
        members = [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
        held = sum(x.untyped_storage().nbytes() for x in members if isinstance(x, Tensor))
    each = (held - rows * torch.float32.itemsize) / (rows * columns)
    return {"out_features": rows, "in_features": columns, "bytes": held, "bytes_per_element": each}


MEMORY = Probe(
    memory,
    "a layer of {out_features}x{in_features} holds {bytes:,} bytes, which is "
    "{bytes_per_element:.4f} an element plus the scales",
)
