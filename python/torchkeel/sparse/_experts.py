"""The experts of a mixture, which transformers fuses into one module with 3-D weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchkeel._library import autocast_dtype, define, needs_dispatch, needs_grad
from torchkeel._native import call, kernel

from ._grouped import GroupedSparseLinear, dense_product

_MOE = "transformers.integrations.moe"
_ROUTE_INTO, _GATED_EXPERTS = kernel("_route_into"), kernel("_gated_experts")

# Told a projection's name, input, offsets and sources.
Observer = Callable[[str, Tensor, Tensor, Tensor | None], None]


class SparseExperts(nn.Module):
    """What `sparsify_` turns a module of fused experts into. It is called as that module was.

    It keeps the module's attributes, biases and activation. Each fused weight, such as `down_proj`,
    becomes a submodule of that name, with the buffers of a `SparseLinear` for all the experts.
    """

    _dense_type: Any  # Its class before, whose methods have the model's own gate.
    gate_up_proj: Any
    down_proj: Any
    num_experts: int

    @classmethod
    def _adopt(cls, module: Any) -> None:
        """In place, so that hooks, biases and references to the module stay."""
        if not isinstance(module, cls):
            module._dense_type, module.__class__ = type(module), cls

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sums the outputs of each token's chosen experts.

        Args:
            hidden_states: `[tokens, hidden_size]`.
            top_k_index: The experts that each token chose, `[tokens, top_k]`.
            top_k_weights: The weight of each choice, in the same shape.
        """
        _require_routing(hidden_states, top_k_index, top_k_weights)
        if (output := self._run_fused(hidden_states, top_k_index, top_k_weights)) is not None:
            return output
        return run_experts(self, None, hidden_states, top_k_index, top_k_weights)

    def _run_fused(self, input: Tensor, choices: Tensor, weights: Tensor) -> Tensor | None:
        """The usual experts on a GPU in one call, whose kernels also gather, gate and mix."""
        if is_dynamo_compiling() or not (input.is_cuda and _is_swiglu(self)):
            return None
        layers: Any = self.gate_up_proj, self.down_proj
        if not all(type(x) is GroupedSparseLinear and not has_hooks(x) for x in layers):
            return None
        if needs_dispatch(None, input, choices, weights) or needs_grad(input, weights):
            return None
        if input.shape[1] != layers[0].in_features or autocast_dtype(input) not in (
            None,
            input.dtype,
        ):
            return None
        packed = (x for y in layers for x in (y.values, y.meta, y.weight_scale, y.fast_accum))
        routing = choices.long().contiguous(), weights.contiguous(), self.num_experts
        output: Tensor = call(_GATED_EXPERTS, input, *routing, layers[1].in_features, *packed)
        return output


def is_experts(module: nn.Module) -> bool:
    """Whether the class has transformers' `use_experts_implementation`, or is ours."""
    source = getattr(type(module).forward, "__globals__", {}).get("__name__")
    return source == _MOE or isinstance(module, SparseExperts)


def projections_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def run_experts(
    experts: Any,
    observe: Observer | None,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The general way, for experts of any kind whose projections are dense or sparse."""
    kind = getattr(experts, "_dense_type", type(experts))
    offsets, sources, places = _route(top_k_index.long(), experts.num_experts)

    def project(name: str, input: Tensor, sources: Tensor | None) -> Tensor:
        if observe is not None:
            observe(name, input, offsets, sources)
        held, bias = (
            getattr(experts, name),
            getattr(experts, f"{name}_bias") if experts.has_bias else None,
        )
        if isinstance(held, Tensor):
            weights = held.mT if experts.is_transposed else held
            return dense_product(weights, input, offsets, bias, sources)
        output: Tensor = held(input, offsets, bias, sources)
        return output

    up, down = projections_of(experts)
    rows = project(up, hidden_states, sources)
    rows = kind._apply_gate(experts, rows) if experts.has_gate else experts.act_fn(rows)
    rows = project(down, rows, None).index_select(0, places)
    is_known = (top_k_index >= 0) & (top_k_index < experts.num_experts)
    if getattr(experts, "has_post_expert_norm", False):
        rows = kind._apply_post_expert_norm(experts, rows, (top_k_index * is_known).flatten())
    weights = top_k_weights.where(is_known, torch.nan).unsqueeze(2)
    return (rows.view(*top_k_index.shape, rows.shape[1]) * weights).sum(1).to(hidden_states.dtype)


def _is_swiglu(experts: Any) -> bool:
    """Whether they compute `down(silu(gate) * up)`, and nothing else."""
    gate, activation = experts._dense_type._apply_gate, type(getattr(experts, "act_fn", None))
    is_silu = activation is nn.SiLU or activation.__name__ == "SiLUActivation"
    has_extras = experts.has_bias or getattr(experts, "has_post_expert_norm", False)
    return experts.has_gate and gate.__module__ == _MOE and is_silu and not has_extras


def _require_routing(input: Tensor, choices: Tensor, weights: Tensor) -> None:
    if (
        input.ndim != 2
        or choices.ndim != 2
        or len(choices) != len(input)
        or weights.shape != choices.shape
    ):
        raise ValueError(
            "SparseExperts: hidden_states must be [tokens, hidden_size], and top_k_index and "
            f"top_k_weights [tokens, top_k], got shapes {list(input.shape)}, "
            f"{list(choices.shape)} and {list(weights.shape)}"
        )
    if choices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"SparseExperts: top_k_index must be int64 or int32, got {choices.dtype}")


def _allocate_routes(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    sizes = experts, choices.numel(), choices.numel()
    offsets, sources, places = (choices.new_empty(size, dtype=torch.int32) for size in sizes)
    return offsets, sources, places


def _run_route(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `Routes` in src/sparse/experts.h."""
    if choices.is_cuda:
        routes = _allocate_routes(choices, experts)
        call(_ROUTE_INTO, choices.contiguous(), *routes)
        return routes
    if (unknown := choices[(choices < 0) | (choices >= experts)]).numel():
        raise ValueError(
            f"SparseExperts: top_k_index must be in [0, {experts}), got {int(unknown[0])}"
        )
    order = choices.flatten().argsort(stable=True)
    offsets = choices.flatten().bincount(minlength=experts).cumsum(0, dtype=torch.int32)
    return offsets, (order // choices.shape[1]).int(), order.argsort().int()


_route = define(
    "_route",
    "(Tensor choices, int experts) -> (Tensor offsets, Tensor sources, Tensor places)",
    _allocate_routes,
    _run_route,
)
