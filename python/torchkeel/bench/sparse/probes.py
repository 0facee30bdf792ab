"""Measurements beside the product: the bandwidth of packing, and the memory that a layer holds."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchkeel import sparse
from torchkeel.bench.bandwidth import moving
from torchkeel.bench.case import Json, Probe, Run
from torchkeel.bench.footprint import requested_bytes
from torchkeel.bench.sparse import workloads
from torchkeel.bench.sparse.contenders import dense_layer
from torchkeel.bench.sparse.workloads import Settings, Shape
from torchkeel.testing.tolerance import Mismatch


class Matrix:
    """What the operations of the bandwidth suite read."""

    def __init__(self, settings: Settings) -> None:
        self.dense = workloads.random_weight(Shape(*[settings.bandwidth_size] * 2), settings)
        self.sources = workloads.rotation(self.dense.clone, self.dense.nbytes, settings.device)


def quantize_rows(matrix: Matrix) -> Run:
    def check(results: tuple[Tensor, Tensor]) -> Json:
        quantized, scale = results
        format_, dense = torch.finfo(quantized.dtype), matrix.dense.float()
        scaled = dense / scale.unsqueeze(1)
        half_ulp = format_.eps / 2 * scaled.abs().clamp(min=format_.tiny)
        slack = 4 * torch.finfo(torch.float32).eps * scaled.abs()  # It multiplies by 1 / scale.
        if not torch.allclose(scale, dense.abs().amax(1) / format_.max, rtol=1e-6, atol=0):
            raise Mismatch("quantize_rows gave wrong scales")
        if not ((quantized.float() - scaled).abs() <= half_ulp + slack).all():
            raise Mismatch("quantize_rows gave wrong values")
        return {}

    return _rotated(sparse.quantize_rows, matrix.sources, check)


def compress(matrix: Matrix) -> Run:
    weight = sparse.quantize_rows(matrix.dense)[0]

    def check(packed: tuple[Tensor, Tensor]) -> Json:
        if not sparse.decompress(*packed, weight.shape[1]).float().equal(weight.float()):
            raise Mismatch("compress and decompress changed the weight")
        return {}

    sources = workloads.rotation(weight.clone, weight.nbytes, weight.device.type)
    return _rotated(functools.partial(sparse.compress, check=False), sources, check)


def _rotated(
    operation: Callable[[Tensor], Any], sources: list[Tensor], check: Callable[[Any], Json]
) -> Run:
    """Each call keeps its latest output, since writes to one buffer might stay in the cache."""
    outputs: dict[int, object] = {}

    def call(i: int) -> object:
        outputs[i] = operation(sources[i])
        return outputs[i]

    calls = [functools.partial(call, i) for i in range(len(sources))]
    return moving([sources[0], *operation(sources[0])], calls, check)


def memory(settings: Settings) -> Json:
    """What a layer holds once it has run and the dense one is gone."""
    shape = settings.shapes[-1]

    def used_layer() -> nn.Module:
        layer = sparse.SparseLinear.from_dense(
            dense_layer(workloads.random_weight(shape, settings))
        )
        layer(workloads.random_input(1, shape.in_features, settings))
        return layer

    layer = used_layer()
    if settings.device == "cuda":
        before = _bytes_in_use()  # After a first layer: what is loaded once is not a layer's.
        second = used_layer()
        held = _bytes_in_use() - before
        del second
    else:
        members = [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
        held = sum(x.untyped_storage().nbytes() for x in members if isinstance(x, Tensor))
    scales = shape.out_features * torch.float32.itemsize
    return {
        **shape._asdict(),
        "bytes": held,
        "bytes_per_element": (held - scales) / (shape.out_features * shape.in_features),
    }


def _bytes_in_use() -> int:
    gc.collect()
    return requested_bytes()


MEMORY = Probe(
    memory,
    "a layer of {out_features}x{in_features} holds {bytes:,} bytes, which is "
    "{bytes_per_element:.4f} an element plus the scales",
)
