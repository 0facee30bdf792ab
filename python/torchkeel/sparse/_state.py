"""A model's state dict, as a checkpoint sees it."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchkeel._library import has_dtensor

from ._sites import address
from ._trainable import TrainableSparseLinear


def state_of(model: nn.Module, operator: str) -> dict[str, Tensor]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operator}: model must be an nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, TrainableSparseLinear):
            raise ValueError(
                f"{operator}: the sparse layers must be frozen, got the trainable {name!r}. "
                "sparsify_(model) freezes them. To go on training later, use the state dict"
            )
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


def require_unsharded(model: nn.Module, operator: str) -> None:
    """FSDP goes on gathering the parameters of a layer that was replaced."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    for name, module in model.named_modules():
        if isinstance(module, wrappers) or has_dtensor(*module.parameters(recurse=False)):
            raise TypeError(
                f"{operator}: the model must not be sharded, got {type(module).__name__} at "
                f"{name!r}. Load its full state dict into a copy that is not"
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
