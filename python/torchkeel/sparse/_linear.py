"""A linear layer that holds its weight packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchkeel._arguments import wrong_dtype
from torchkeel._library import needs_dispatch, needs_grad
from torchkeel._native import call, kernel

from ._dense import bias_of, is_conv1d, is_dense, quantizable, require_finite, weight_of
from ._functions import FP8_DTYPES, as_matrix, compress, quantize_rows
from ._libraries import extend_libraries
from ._operators import packed_shapes
from ._product import StraightThrough, dequantized, output_dtype, product
from ._pruning import prune_magnitude

PACKED_NAMES = ("values", "meta", "weight_scale")

_QUANTIZED_LINEAR = kernel("_quantized_linear")


class SparseLinear(nn.Module):
    """`nn.Linear` with a frozen FP8 2:4 weight. It quantises each row of its input to e4m3.

    The constructor makes a layer of zeros to load a state dict into. `from_dense` converts a layer.
    Casts such as `half()` change the bias alone. Gradients reach the input and the bias.
    """

    meta: Tensor
    weight_scale: Tensor
    bias: nn.Parameter | None
    # The dense layer that its model expects in its place, should it become one again.
    _dense_dtype = torch.float32
    _replaces_conv1d = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_dtype: torch.dtype = torch.float8_e4m3fn,
        fast_accum: bool = False,
    ) -> None:
        super().__init__()
        require_fp8(weight_dtype, "SparseLinear")
        self.in_features = in_features
        self.out_features = out_features
        self.fast_accum = fast_accum
        values, meta = packed_shapes(out_features, in_features)
        self.values = torch.zeros(values, dtype=weight_dtype, device=device)
        self.register_buffer("meta", torch.zeros(meta, dtype=torch.uint8, device=device))
        scale = torch.ones(out_features, dtype=torch.float32, device=device)
        self.register_buffer("weight_scale", scale)
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)
        self._dense_dtype = zeros.dtype
        extend_libraries()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        extend_libraries()

    # The buffer itself is uint8: gloo cannot broadcast FP8 for DDP, and pickle cannot read it back.
    @property
    def values(self) -> Tensor:
        """The weight's FP8 values, as `compress` packs them."""
        raw: Any = self._buffers["values"]
        values: Tensor = raw.view(self._weight_dtype)
        return values

    @values.setter
    def values(self, values: Tensor) -> None:
        if values.dtype != torch.uint8:
            require_fp8(values.dtype, "SparseLinear")
            self._weight_dtype = values.dtype
        self._buffers["values"] = values.view(torch.uint8)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "values":  # nn.Module would replace the buffer without asking the property.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @classmethod
    def from_dense(
        cls,
        linear: nn.Module,
        *,
        weight_dtype: torch.dtype = torch.float8_e4m3fn,
        fast_accum: bool = False,
    ) -> "SparseLinear":
        """Converts an `nn.Linear` or a `Conv1D` of transformers, which is left as it was.

        It keeps the two largest of every four weights, since it has no inputs to calibrate on.
        To prune a trained model, or to have a weight that is not 2:4 refused, use `sparsify_`.
        """
        operator = "SparseLinear.from_dense"
        if not is_dense(linear):
            kind = type(linear).__name__
            raise TypeError(f"{operator}: linear must be an nn.Linear or a Conv1D, got {kind}")
        require_fp8(weight_dtype, operator)
        weight = quantizable(weight_of(linear))
        require_finite(weight, operator, "the weight")
        quantized, scale = quantize_rows(prune_magnitude(weight), weight_dtype)
        layer = cls.from_quantized(quantized, scale, bias_of(linear), fast_accum=fast_accum)
        layer._stand_in_for(linear)
        return layer

    @classmethod
    def from_quantized(
        cls,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        fast_accum: bool = False,
    ) -> "SparseLinear":
        """Packs an FP8 2:4 weight without rounding. `weight_scale` has one number for each row."""
        values, meta = compress(weight)
        out_features, in_features = weight.shape
        for name, vector in (("weight_scale", weight_scale), ("bias", bias)):
            if vector is not None and vector.shape != (out_features,):
                raise ValueError(
                    f"SparseLinear.from_quantized: {name} must have shape [{out_features}], "
                    f"got {list(vector.shape)}"
                )
        layer = cls(in_features, out_features, bias=False, device="meta", fast_accum=fast_accum)
        layer.values, layer.meta = values, meta
        layer.weight_scale = weight_scale.detach().to(weight.device, torch.float32, copy=True)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A new dense `[out_features, in_features]` copy of the weight."""
        return dequantized(self.values, self.meta, self.weight_scale, self.in_features).to(dtype)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 0 or input.shape[-1] != self.in_features:
            raise wrong_width(input, self.in_features)
        if (output := self._run_directly(input)) is not None:
            return output
        # Reshaped out here: a view made inside an autograd.Function cannot be changed in place.
        is_matrix = input.ndim == 2
        rows = input if is_matrix else as_matrix("SparseLinear", "the input", input)
        dtype, bias = output_dtype(input), self.bias
        arguments = (rows, bias, self.values, self.meta, self.weight_scale, dtype, self.fast_accum)
        # An autograd.Function costs about as much as a small product does.
        if needs_grad(input, bias):
            output = StraightThrough.apply(*arguments)
        else:
            output = product(*arguments)
        return output if is_matrix else output.view(*input.shape[:-1], self.out_features)

    def _run_directly(self, input: Tensor) -> Tensor | None:
        """Runs a plain call that needs no gradient, and leaves its checks to C++.

        A step of generation takes a GPU less time than the general path takes Python.
        """
        if is_dynamo_compiling() or input.layout is not torch.strided:
            return None
        buffers, parameters = self._buffers, self._parameters  # Module.__getattr__ is slow.
        try:
            values: Any = buffers["values"]
            operands = buffers["meta"], buffers["weight_scale"], parameters["bias"]
        except KeyError:  # A parametrisation, for one, has taken its place.
            return None
        if needs_dispatch(None, input, values, *operands) or needs_grad(input, *operands):
            return None
        is_e5m2, dtype = self._weight_dtype is torch.float8_e5m2, output_dtype(input)
        rows = input if input.ndim == 2 else input.contiguous()
        output: Tensor = call(
            _QUANTIZED_LINEAR, rows, values, is_e5m2, *operands, self.fast_accum, dtype
        )
        return output

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weight_dtype={self.values.dtype}, "
            f"fast_accum={self.fast_accum}"
        )

    def _stand_in_for(self, dense: nn.Module) -> None:
        self._dense_dtype, self._replaces_conv1d = weight_of(dense).dtype, is_conv1d(dense)
        self.train(dense.training)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        packed = [self._buffers[name] for name in PACKED_NAMES]
        self._dense_dtype = fn(self.meta.new_empty(0, dtype=self._dense_dtype)).dtype

        def without_casting(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in packed):
                probe = fn(tensor.new_empty(0))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(without_casting, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "values"] = self.values

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # torch would cast these silently, and e5m2's large values are NaN in e4m3.
        *_, error_messages = rest
        wrong = [
            f"{prefix}{name} must be {getattr(self, name).dtype}, got {tensor.dtype}"
            for name in PACKED_NAMES
            if isinstance(tensor := state_dict.get(prefix + name), Tensor)
            and tensor.dtype != getattr(self, name).dtype
        ]
        wrong = wrong or damage_in(state_dict, prefix)
        error_messages.extend(wrong)
        if wrong:
            return
        if isinstance(values := state_dict.get(prefix + "values"), Tensor):
            state_dict = {**state_dict, prefix + "values": values.view(torch.uint8)}
        super()._load_from_state_dict(state_dict, prefix, *rest)


def is_damaged(meta: Tensor) -> bool:
    """Whether the two positions of any group of four fail to ascend. Padding is all zeros."""
    halves = meta & 0xF, meta >> 4
    return any((((half & 3) >= (half >> 2)) & (half != 0)).any() for half in halves)


def damage_in(state_dict: dict[str, Any], prefix: str) -> list[str]:
    """The message for a layer's damaged `meta`, if it has one."""
    meta = state_dict.get(prefix + "meta")
    if type(meta) is Tensor and not meta.is_meta and is_damaged(meta.to(torch.uint8)):
        return [f"{prefix}meta is damaged: its positions must ascend"]
    return []


def require_fp8(weight_dtype: torch.dtype, operator: str) -> None:
    if weight_dtype not in FP8_DTYPES:
        raise wrong_dtype(operator, "weight_dtype", weight_dtype, FP8_DTYPES)


def wrong_width(input: Tensor, in_features: int) -> ValueError:
    return ValueError(
        f"SparseLinear: the input's last dimension must be {in_features}, "
        f"got shape {list(input.shape)}"
    )
