"""The public functions. They turn batches into matrices, and leave most checks to C++."""

import torch
from torch import Tensor

from torchkeel._arguments import require_rank, require_tensor, require_tensors, wrong_dtype
from torchkeel._library import WIDE_FLOATS, needs_dispatch, needs_grad

from . import _operators

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_OPERANDS = ("input", "input_scale", "values", "meta", "weight_scale", "bias")


def quantize_rows(x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """Quantises each row of `x` to FP8, so that `x` is about `quantized * scale[..., None]`.

    Returns `quantized`, in the shape of `x`, and the float32 `scale`, of shape `x.shape[:-1]`.
    Neither requires grad.
    """
    require_tensor("quantize_rows", "x", x)
    if dtype not in FP8_DTYPES:
        raise wrong_dtype("quantize_rows", "dtype", dtype, FP8_DTYPES)
    is_matrix = x.dim() == 2
    rows = x if is_matrix else as_matrix("quantize_rows", "x", x)
    if needs_dispatch("quantize_rows", x):
        quantized, scale = _operators.quantize_rows(rows, dtype)
    else:
        quantized, scale = _operators.run_quantize_rows(rows, dtype)
    return (quantized, scale) if is_matrix else (quantized.view(x.shape), scale.view(x.shape[:-1]))


def compress(weight: Tensor, *, check: bool = True) -> tuple[Tensor, Tensor]:
    """Packs a 2:4 sparse FP8 weight of `[out_features, in_features]` as `(values, meta)`.

    A group of four with more than two nonzero values raises `ValueError`, and finding that out
    waits for the GPU. With `check=False` nothing waits, and such a group keeps its first two.
    """
    require_tensor("compress", "weight", weight)
    require_rank("compress", "weight", weight, (2,))
    if needs_dispatch("compress", weight):
        values, meta = _operators.compress(weight, check)
        return values, meta
    return _operators.run_compress(weight, check)


def decompress(values: Tensor, meta: Tensor, in_features: int | None = None) -> Tensor:
    """The dense FP8 weight. Without `in_features` it keeps its padding to a multiple of 32."""
    require_tensors("decompress", ("values", "meta"), values, meta)
    require_rank("decompress", "values", values, (2,))
    if in_features is None:
        in_features = 2 * values.size(1)
    elif not isinstance(in_features, int | torch.SymInt):
        raise TypeError(f"decompress: in_features must be an int, got {type(in_features).__name__}")
    elif in_features < 0 or (in_features + 31) // 32 * 16 != values.size(1):
        raise ValueError(
            f"decompress: in_features, rounded up to a multiple of 32, must be twice the "
            f"{values.size(1)} columns of values, got {in_features}"
        )
    observed = needs_dispatch("decompress", values, meta)
    run = _operators.decompress if observed else _operators.run_decompress
    return run(values, meta, in_features)


def apply_pattern(weight: Tensor, meta: Tensor) -> Tensor:
    """A contiguous copy of a dense weight, with zeros wherever `meta` has no position."""
    observed = needs_dispatch("apply_pattern", weight, meta) or needs_grad(weight)
    run = _operators.apply_pattern if observed else _operators.run_apply_pattern
    return run(weight, meta)


def scaled_linear(
    input: Tensor,
    input_scale: Tensor,
    values: Tensor,
    meta: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    fast_accum: bool = False,
    offsets: Tensor | None = None,
) -> Tensor:
    """`(input @ weight.T) * weight_scale * input_scale[..., None] + bias`, for a packed weight.

    Args:
        input: FP8, `[..., in_features]`.
        input_scale: float32, `[...]` or `[..., 1]`.
        values, meta: The weight, from `compress`.
        weight_scale: float32, `[out_features]` or `[out_features, 1]`.
        bias: float32, bfloat16 or float16, `[out_features]`.
        out_dtype: One of those three. By default that of the bias, or else bfloat16.
        fast_accum: Lets a GPU sum in its tensor cores' short accumulator throughout.
        offsets: int32 `[groups]`, for a grouped product: where each group's rows of `input` end.
            The weight, its scale and the bias then hold one group's `out_features` after another.
    """
    tensors: tuple[Tensor, ...] = (input, input_scale, values, meta, weight_scale)
    if bias is not None:
        tensors += (bias,)
    require_tensors("scaled_linear", _OPERANDS, *tensors)
    require_rank("scaled_linear", "values", values, (2,))
    if offsets is not None:
        require_tensor("scaled_linear", "offsets", offsets)
        tensors += (offsets,)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if bias is None else bias.dtype
    elif out_dtype not in WIDE_FLOATS:
        raise wrong_dtype("scaled_linear", "out_dtype", out_dtype, WIDE_FLOATS)

    is_matrix = input.dim() == 2
    rows = input if is_matrix else as_matrix("scaled_linear", "input", input)
    if not is_matrix or input_scale.dim() != 1:
        input_scale = _as_vector("input_scale", input_scale, input.shape[:-1])
    if weight_scale.dim() != 1:
        weight_scale = _as_vector("weight_scale", weight_scale, values.shape[:1])

    if needs_dispatch("scaled_linear", *tensors) or needs_grad(*tensors):
        run = _operators.scaled_linear
    else:
        run = _operators.run_scaled_linear
    operands = rows, input_scale, values, meta, weight_scale, bias
    output: Tensor = run(*operands, fast_accum, out_dtype, offsets)
    return output if is_matrix else output.view(*input.shape[:-1], output.shape[1])


def as_matrix(op: str, name: str, tensor: Tensor) -> Tensor:
    if tensor.dim() == 0:
        raise ValueError(f"{op}: {name} must have at least 1 dimension, got shape []")
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def _as_vector(name: str, scale: Tensor, shape: torch.Size) -> Tensor:
    if scale.shape != shape and scale.shape != (*shape, 1):
        raise ValueError(
            f"scaled_linear: {name} must have shape {list(shape)} or {[*shape, 1]}, "
            f"got {list(scale.shape)}"
        )
    return scale.flatten()
