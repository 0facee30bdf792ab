"""A model's state dict, as a checkpoint sees it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchkeel._library import has_dtensor

from ._sites import address


def state_of(model: nn.Module, operator: str) -> dict[str, Tensor]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operator}: model must be an nn.Module, got {type(model).__name__}")
    state = model.state_dict(keep_vars=True)
    require_whole_tensors(state, operator)
    return state


def require_whole_tensors(state: Mapping[str, Any], operator: str) -> None:
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{operator}: {name} must be a tensor, got {type(tensor).__name__}")
        if has_dtensor(tensor):
            raise TypeError(
                f"{operator}: {name} must be a whole tensor, got a DTensor. Call it before "
                "sharding the model, or use torch.distributed.checkpoint"
            )


def require_memory(state: Mapping[str, Tensor], operator: str) -> None:
    for name, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(f"{operator}: {name} must have memory, got one on the meta device")


def tied_names(state: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of each tensor."""
    groups = defaultdict(list)
    for name, tensor in state.items():
        groups[address(tensor), tensor.dtype, tensor.shape, tensor.stride()].append(name)
    return list(groups.values())


def prefix_of(module_name: str) -> str:
    return f"{module_name}." if module_name else ""
