"""Measurements beside the product: the bandwidth of packing, and the memory that a layer holds."""

import functools
import gc
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchkeel import sparse
from torchkeel.bench.bandwidth import Job, beside_a_copy
from torchkeel.bench.footprint import requested_bytes
from torchkeel.bench.report import Json
from torchkeel.bench.sparse import workloads
from torchkeel.bench.sparse.contenders import dense_layer
from torchkeel.bench.sparse.workloads import Settings, Shape
from torchkeel.bench.tolerance import Mismatch


def bandwidth(settings: Settings) -> Json:
    """Bytes read and written in a second, beside the faster of two ways to copy."""
    matrix = workloads.random_weight(Shape(*[settings.bandwidth_size] * 2), settings)
    quantized = _checked_quantization(matrix)
    device = settings.device
    jobs = {
        "compress": _rotated_job(lambda x: sparse.compress(x, check=False), quantized, device),
        "quantize_rows": _rotated_job(sparse.quantize_rows, matrix, device),
    }
    copies = {
        "clone": _rotated_job(lambda x: (x.clone(),), matrix, device),
        "negate": _rotated_job(lambda x: (x.neg(),), matrix, device),
    }
    rates = beside_a_copy(jobs, copies, device, settings.repeats)
    return {"size": settings.bandwidth_size, "operations": rates}


def _rotated_job(
    operation: Callable[[Tensor], tuple[Tensor, ...]], source: Tensor, device: str
) -> Job:
    """Each call keeps its latest output, since writes to one buffer might stay in the cache."""
    moved = source.nbytes + sum(result.nbytes for result in operation(source))
    sources = workloads.rotation(source.clone, source.nbytes, device)
    outputs: dict[int, object] = {}

    def call(i: int) -> None:
        outputs[i] = operation(sources[i])

    return Job([functools.partial(call, i) for i in range(len(sources))], moved)


def _checked_quantization(matrix: Tensor) -> Tensor:
    """Also checks that the quantised matrix survives packing."""
    quantized, scale = sparse.quantize_rows(matrix)
    format_ = torch.finfo(quantized.dtype)
    scaled = matrix.float() / scale.unsqueeze(1)
    half_ulp = format_.eps / 2 * scaled.abs().clamp(min=format_.tiny)
    slack = 4 * torch.finfo(torch.float32).eps * scaled.abs()  # The kernel multiplies by 1 / scale.
    if not torch.allclose(scale, matrix.abs().amax(1).float() / format_.max, rtol=1e-6, atol=0):
        raise Mismatch("quantize_rows gave wrong scales")
    if not ((quantized.float() - scaled).abs() <= half_ulp + slack).all():
        raise Mismatch("quantize_rows gave wrong values")
    unpacked = sparse.decompress(*sparse.compress(quantized, check=False), matrix.shape[1])
    if not unpacked.float().equal(quantized.float()):
        raise Mismatch("compress and decompress changed the weight")
    return quantized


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
