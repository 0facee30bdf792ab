"""A linear layer that trains master weights under a fixed 2:4 pattern."""

from typing import Any

import torch
from torch import Tensor, nn

from torchkeel._library import needs_dispatch

from ._dense import is_conv1d, quantizable, require_finite
from ._functions import apply_pattern, as_matrix, compress, quantize_rows
from ._libraries import extend_libraries
from ._linear import SparseLinear, damage_in, wrong_width
from ._operators import run_quantize_kept
from ._product import output_dtype, product

_FP8 = torch.float8_e4m3fn


class TrainableSparseLinear(nn.Module):
    """What `sparsify_(..., trainable=True)` puts in the place of a linear layer.

    `weight` is the dense layer's own parameter, with zeros where it was pruned. Each call rounds it
    to FP8 and packs it, and gives exactly what the frozen `SparseLinear` would. The gradients are
    those of a product without rounding, and zero for the pruned weights.

    Args:
        weight: 2:4, of `[out_features, in_features]`. Its zeros fix the pattern.
        bias: Of `[out_features]`, or None.
        transposed: `weight` is `[in_features, out_features]`, as in transformers' `Conv1D`.
    """

    meta: Tensor  # The pattern, as `compress` packs it.
    bias: nn.Parameter | None

    def __init__(
        self,
        weight: nn.Parameter,
        bias: nn.Parameter | None = None,
        *,
        transposed: bool = False,
        weight_dtype: torch.dtype = torch.float8_e4m3fn,
        fast_accum: bool = False,
    ) -> None:
        super().__init__()
        self.weight = weight
        self.register_parameter("bias", bias)
        self.transposed, self.weight_dtype, self.fast_accum = transposed, weight_dtype, fast_accum
        _, meta = compress((self._rows.detach() != 0).view(torch.uint8).view(_FP8))
        self.register_buffer("meta", meta)
        self.out_features, self.in_features = self._rows.shape
        extend_libraries()

    @classmethod
    def _replacing(
        cls, layer: nn.Module, weight: Tensor, **options: Any
    ) -> "TrainableSparseLinear":
        """Takes over a dense layer's parameter, which an optimiser may refer to."""
        parameter = layer.get_parameter("weight")
        with torch.inference_mode(parameter.is_inference()), torch.no_grad():
            parameter.copy_(weight.T if is_conv1d(layer) else weight)
        if parameter.is_inference():
            parameter = nn.Parameter(parameter.clone())
        parameter.requires_grad = True
        return cls(parameter, transposed=is_conv1d(layer), **options)

    @classmethod
    def _thawed(cls, layer: SparseLinear) -> "TrainableSparseLinear":
        weight, transposed = layer.dequantize(layer._dense_dtype), layer._replaces_conv1d
        trainable = cls(
            nn.Parameter(weight.T.contiguous() if transposed else weight),
            transposed=transposed,
            weight_dtype=layer.values.dtype,
            fast_accum=layer.fast_accum,
        )
        trainable.meta = layer.meta.clone()  # It also keeps the weights that were rounded to zero.
        return trainable

    def freeze(self) -> SparseLinear:
        """A `SparseLinear` with the same outputs. This layer is left as it was."""
        weight = self._pruned_rows()
        require_finite(weight, "TrainableSparseLinear.freeze", "the weight")
        quantized, scale = quantize_rows(weight, self.weight_dtype)
        layer = SparseLinear.from_quantized(quantized, scale, self.bias, fast_accum=self.fast_accum)
        layer._dense_dtype, layer._replaces_conv1d = self.weight.dtype, self.transposed
        layer.train(self.training)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 0 or input.shape[-1] != self.in_features:
            raise wrong_width(input, self.in_features)
        rows = as_matrix("SparseLinear", "the input", input)
        settings = output_dtype(input), self.weight_dtype, self.fast_accum
        output: Tensor = _MaskedProduct.apply(rows, self._rows, self.bias, self.meta, *settings)
        return output if input.ndim == 2 else output.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weight_dtype={self.weight_dtype}, "
            f"fast_accum={self.fast_accum}"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        extend_libraries()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, error_messages = rest
        if damage := damage_in(state_dict, prefix):
            error_messages.extend(damage)
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    @property
    def _rows(self) -> Tensor:
        return self.weight.T if self.transposed else self.weight

    def _pruned_rows(self) -> Tensor:
        return _pruned(self._rows.detach(), self.meta)


SPARSE_LAYERS = (SparseLinear, TrainableSparseLinear)


class _MaskedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        pattern: Tensor,
        dtype: torch.dtype,
        weight_dtype: torch.dtype,
        fast_accum: bool,
    ) -> Tensor:
        # Masked again, since optimisers such as Muon also move weights whose gradient is zero.
        packed = _packed(weight, pattern, weight_dtype)
        # FSDP frees the weight until the backward pass, but it could not free a packed copy.
        ctx.save_for_backward(input, weight)
        # Not saved, since DDP writes every buffer again before each forward pass.
        ctx.pattern = pattern
        return product(input, bias, *packed, dtype, fast_accum)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        dtype = grad_output.dtype
        grad_input = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_input = grad_output @ apply_pattern(weight.to(dtype), ctx.pattern)
        if ctx.needs_input_grad[1]:
            grad_weight = apply_pattern(grad_output.T @ input.to(dtype), ctx.pattern)
        if ctx.needs_input_grad[2]:
            grad_bias = grad_output.sum(0, dtype=torch.float32)
        return grad_input, grad_weight, grad_bias, None, None, None, None


def kept_by(meta: Tensor, out_features: int, in_features: int) -> Tensor:
    """True for each weight that has a place in the pattern."""
    ones = meta.new_ones((), dtype=torch.bfloat16).expand(out_features, in_features)
    return apply_pattern(ones, meta) != 0


def _packed(weight: Tensor, pattern: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The values, the positions and the scale of the weights that the pattern keeps."""
    if weight.is_cuda and not needs_dispatch("TrainableSparseLinear", weight, pattern):
        values, scale = run_quantize_kept(quantizable(weight), pattern, dtype)
        return values, pattern, scale
    quantized, scale = quantize_rows(_pruned(weight, pattern), dtype)
    return *compress(quantized, check=False), scale


def _pruned(weight: Tensor, meta: Tensor) -> Tensor:
    return apply_pattern(quantizable(weight), meta)
