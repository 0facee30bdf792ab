"""Measurements beside the product: the bandwidth of packing, and the memory that a layer holds."""

import functools
import gc
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchkeel import sparse
from torchkeel.bench import timing
from torchkeel.bench.report import Json
from torchkeel.bench.sparse import workloads
from torchkeel.bench.sparse.contenders import dense_layer
from torchkeel.bench.sparse.workloads import Settings, Shape
from torchkeel.bench.tolerance import Mismatch

LAPS = 4  # Of the rotated inputs, in one graph.


def bandwidth(settings: Settings) -> Json:
    """Bytes read and written in a second, beside the faster of two ways to copy."""
    matrix = workloads.random_weight(Shape(*[settings.bandwidth_size] * 2), settings)
    quantized = _checked_quantization(matrix)
    jobs: dict[str, tuple[Callable[[Tensor], tuple[Tensor, ...]], Tensor]] = {
        "compress": (lambda x: sparse.compress(x, check=False), quantized),
        "quantize_rows": (sparse.quantize_rows, matrix),
        # In a graph, `clone` may go to a copy engine, which is slower than a kernel.
        "clone": (lambda x: (x.clone(),), matrix),
        "negate": (lambda x: (x.neg(),), matrix),
    }
    heat = timing.Heat(settings.device)
    moved, calls = {}, {}
    for name, (job, source) in jobs.items():
        moved[name] = source.nbytes + sum(result.nbytes for result in job(source))
        calls[name] = _rotated_calls(job, source, settings.device)
        heat.enter(name, calls[name] * LAPS)
    rates = {
        name: {"microseconds": time, "bytes_per_second": moved[name] / time * 1e6}
        for name, time in heat.microseconds(settings.repeats).items()
    }
    copies = rates.pop("clone"), rates.pop("negate")
    rates["copy"] = min(copies, key=lambda rate: rate["microseconds"])
    for rate in rates.values():
        rate["share_of_copy"] = rate["bytes_per_second"] / rates["copy"]["bytes_per_second"]
    return {"size": settings.bandwidth_size, "operations": rates}


def _rotated_calls(
    job: Callable[[Tensor], object], source: Tensor, device: str
) -> list[timing.Call]:
    """Each keeps its latest output, since writes to one reused buffer might stay in the cache."""
    sources = workloads.rotation(source.clone, source.nbytes, device)
    outputs: dict[int, object] = {}

    def call(i: int) -> None:
        outputs[i] = job(sources[i])

    return [functools.partial(call, i) for i in range(len(sources))]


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
    return int(torch.cuda.memory_stats()["requested_bytes.all.current"])
