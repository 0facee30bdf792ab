"""Tensor parallelism for `SparseLinear`, as styles for torch's `parallelize_module`.

A packed weight cannot be sliced, so each rank packs its own part and holds it in plain buffers. The
state dict has the unpacked weight as a DTensor instead, which any number of ranks can load.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, parallel

from torchkeel._arguments import require_tensor
from torchkeel._library import WIDE_FLOATS, needs_grad
from torchkeel._ranks.agreement import agreement
from torchkeel._ranks.mesh import from_local, own_span, require_own_shape
from torchkeel.sparse._functions import compress, decompress
from torchkeel.sparse._linear import PACKED_NAMES, SparseLinear, wrong_width
from torchkeel.sparse._product import PartialProduct, StraightThrough, dequantized, output_dtype
from torchkeel.sparse._pruning import GROUP

_OUTPUTS, _INPUTS = 0, 1  # The dimensions of a weight.
_UNSAVED = ("values", "meta")


class ColwiseParallel(parallel.ColwiseParallel):
    """torch's style of this name, which also shards a `SparseLinear` by its output features."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, SparseLinear):
            return _shard(module, device_mesh, _OUTPUTS, self)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """torch's style of this name, which also shards a `SparseLinear` by its input features."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, SparseLinear):
            return _shard(module, device_mesh, _INPUTS, self)
        return super()._apply(module, device_mesh)


class ShardedSparseLinear(SparseLinear):
    """What a style makes of a layer. The numbers of features stay those of the whole layer."""

    _mesh: DeviceMesh
    _cut: int  # The dimension of the weight that is sharded.
    _own_inputs: int
    _style: ColwiseParallel | RowwiseParallel

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            whole = self._whole_input(input)
        else:
            with agreement("SparseLinear", [self._mesh.get_group()]) as facts:
                whole = self._whole_input(input)
                require_own_shape("SparseLinear", "the input", whole)
                facts["the whole input's shape"] = list(whole.shape)
                facts["the input's placements"] = whole.placements
                facts["the dtypes of input and output"] = whole.dtype, output_dtype(whole)
                facts["whether the input needs a gradient"] = needs_grad(whole)
        output = self._by_outputs(whole) if self._cut == _OUTPUTS else self._by_inputs(whole)
        output = output.redistribute(self._mesh, self._style.output_layouts)
        output = output.to(output_dtype(whole))  # type: ignore[assignment]
        return output.to_local() if self._style.use_local_output else output

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A new dense copy of the weight, as a DTensor."""
        own = dequantized(self.values, self.meta, self.weight_scale, self._own_inputs)
        return self._as_weight(own.to(dtype))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, placement={Shard(self._cut)!r}"

    def _whole_input(self, input: Tensor) -> DTensor:
        require_tensor("SparseLinear", "input", input)
        if input.dtype not in WIDE_FLOATS or input.device != self.values.device:
            raise ValueError(
                f"SparseLinear: the input must be float32, bfloat16 or float16 on "
                f"{self.values.device}, got {input.dtype} on {input.device}"
            )
        if not isinstance(input, DTensor) and input.dim() > 0:
            (placement,), shape = self._style.input_layouts, list(input.shape)
            if isinstance(placement, Shard):
                dim = placement.dim % input.dim()
                is_last = dim == input.dim() - 1
                shape[dim] = self.in_features if is_last else shape[dim] * self._mesh.size()
                placement = Shard(dim)
            input = from_local(input, self._mesh, [placement], shape)
        if not isinstance(input, DTensor) or input.shape[-1:] != (self.in_features,):
            raise wrong_width(input, self.in_features)
        if input.device_mesh != self._mesh:
            raise ValueError(
                f"SparseLinear: the input must be on {self._mesh}, got {input.device_mesh}"
            )
        return input

    def _by_outputs(self, input: DTensor) -> DTensor:
        local = input.redistribute(self._mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        rows, dtype = local.reshape(-1, self.in_features), output_dtype(local)
        weight = self.values, self.meta, self.weight_scale
        output = StraightThrough.apply(rows, self._own_bias(), *weight, dtype, self.fast_accum)
        return self._as_output(output, input, Shard(input.dim() - 1))

    def _by_inputs(self, input: DTensor) -> DTensor:
        local = input.redistribute(self._mesh, [Shard(input.dim() - 1)]).to_local()
        rows = local.reshape(-1, self._own_inputs)
        own_peaks = rows.detach().abs().amax(1, keepdim=True).float()
        peaks = DTensor.from_local(own_peaks, self._mesh, [Partial("max")], run_check=False)
        bias = self._own_bias()
        if bias is not None and self._mesh.get_local_rank() > 0:
            bias = bias - bias.detach()  # One rank adds it, and all get its gradient.
        weight = self.values, self.meta, self.weight_scale
        options = output_dtype(local), self.fast_accum, peaks.full_tensor()
        output = PartialProduct.apply(rows, bias, *weight, *options)
        return self._as_output(output, input, Partial())

    def _as_output(self, rows: Tensor, input: DTensor, placement: Placement) -> DTensor:
        local = rows.view(*input.shape[:-1], rows.size(1))
        return from_local(local, self._mesh, [placement], (*input.shape[:-1], self.out_features))

    def _own_bias(self) -> Tensor | None:
        bias: Tensor | None = self.bias
        return bias.to_local() if isinstance(bias, DTensor) else bias

    def _own_weight(self) -> Tensor:
        # After `to_empty` the padding holds anything, which `decompress` would refuse to drop.
        return decompress(self.values, self.meta)[:, : self._own_inputs].contiguous()

    def _as_weight(self, local: Tensor) -> DTensor:
        shape = self.out_features, self.in_features
        return from_local(local, self._mesh, [Shard(self._cut)], shape)

    def _as_vector(self, local: Tensor) -> DTensor:
        placement = Shard(0) if self._cut == _OUTPUTS else Replicate()
        return from_local(local, self._mesh, [placement], [self.out_features])

    def _own_part(self, tensor: Tensor) -> Tensor:
        """Of the whole weight, or of a whole vector with an entry for each of its rows."""
        if self._cut >= tensor.dim():
            return tensor
        span = own_span(tensor.size(self._cut), self._cut, self._mesh, [Shard(self._cut)])
        return tensor.narrow(self._cut, *span)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in _UNSAVED:
            del state[prefix + name]
        state[prefix + "weight"] = self._as_weight(self._own_weight())
        state[prefix + "weight_scale"] = self._as_vector(self.weight_scale)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, strict, missing_keys, unexpected_keys, error_messages = rest
        unexpected_keys += [prefix + name for name in _UNSAVED if prefix + name in state_dict]
        rows = self.out_features
        shapes = {"weight": (rows, self.in_features), "weight_scale": (rows,)}
        parts = {}
        for name, shape in shapes.items():
            tensor = state_dict.pop(prefix + name, None)
            if tensor is None:
                missing_keys += [prefix + name] if strict else []
            elif tensor.shape != shape:
                got = list(tensor.shape)
                error_messages.append(f"{prefix}{name} must have shape {list(shape)}, got {got}")
            else:
                parts[name] = self._loaded_part(tensor)
        # What is not there keeps its value, and torch loads the rest as for a whole layer.
        packed = compress(parts["weight"]) if "weight" in parts else (self.values, self.meta)
        scale = parts.get("weight_scale", self.weight_scale)
        state_dict.update(zip([prefix + n for n in PACKED_NAMES], (*packed, scale), strict=True))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _loaded_part(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return self._own_part(tensor)
        placement = Shard(self._cut) if self._cut < tensor.dim() else Replicate()
        return tensor.redistribute(self._mesh, [placement]).to_local()


def _shard(
    layer: SparseLinear, mesh: DeviceMesh, cut: int, style: ColwiseParallel | RowwiseParallel
) -> SparseLinear:
    operator = type(style).__name__
    with agreement(operator, mesh.get_all_groups()) as facts:
        _require_shardable(operator, layer, mesh, cut)
        facts["the layer"] = layer.extra_repr(), None if layer.bias is None else layer.bias.dtype
        facts["the style"] = operator, style.input_layouts, style.output_layouts
    if not layer.values.is_meta:
        layer.to(mesh.device_type)
    weight = decompress(layer.values, layer.meta, layer.in_features)
    bias = None if layer.bias is None else layer.bias.detach()
    if style.src_data_rank is not None and not weight.is_meta:
        for tensor in (weight.view(torch.uint8), layer.weight_scale, bias):
            if tensor is not None:
                dist.broadcast(tensor, group=mesh.get_group(), group_src=style.src_data_rank)

    # `parallelize_module` keeps the object that it gave us.
    layer.__class__ = ShardedSparseLinear
    assert isinstance(layer, ShardedSparseLinear)
    layer._mesh, layer._cut, layer._style = mesh, cut, style
    weight = layer._own_part(weight)
    layer._own_inputs = weight.size(1)
    layer.values, layer.meta = compress(weight, check=False)
    layer.weight_scale = layer._own_part(layer.weight_scale).clone()
    if bias is not None and layer.bias is not None:
        own_bias = layer._as_vector(layer._own_part(bias).clone())
        layer.bias = nn.Parameter(own_bias, layer.bias.requires_grad)
    return layer


def _require_shardable(operator: str, layer: SparseLinear, mesh: DeviceMesh, cut: int) -> None:
    if type(layer) is not SparseLinear:
        raise TypeError(
            f"{operator}: the layer must be a SparseLinear that is not sharded or subclassed, "
            f"got {type(layer).__name__}"
        )
    if mesh.ndim != 1:
        raise ValueError(f"{operator}: the mesh must have one dimension, got {mesh.ndim}")
    share = -(-layer.in_features // mesh.size())
    splits_a_group = share % GROUP and mesh.size() > 1
    if cut == _INPUTS and (splits_a_group or share * (mesh.size() - 1) >= layer.in_features):
        raise ValueError(
            f"{operator}: each rank must get some input features, in whole groups of {GROUP}, got "
            f"{layer.in_features} features for {mesh.size()} ranks"
        )
