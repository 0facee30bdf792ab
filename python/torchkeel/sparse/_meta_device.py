"""Gives memory, on the CPU, to the tensors of a model that was built on the meta device."""

import copy
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from torchkeel._internals import version_of

from ._state import prefix_of


def allocate(
    model: nn.Module, packed: Collection[nn.Module]
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each attribute to set, which leaves the model as it is. Tied tensors stay tied.

    The layers in `packed` are getting sparse weights, so only their biases need memory.
    """
    allocated: dict[Tensor, Tensor] = {}
    unneeded = {
        tensor
        for layer in packed
        for name, tensor in (layer._parameters | layer._buffers).items()
        if name != "bias"
    }
    for path, module in model.named_modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None or not tensor.is_meta or tensor in unneeded:
                continue
            if name in module._non_persistent_buffers_set:
                yield module, name, _recompute(model, path, name)
                continue
            if tensor not in allocated:
                allocated[tensor] = _empty_like(tensor)
            yield module, name, allocated[tensor]


def _empty_like(tensor: Tensor) -> Tensor:
    empty = torch.empty_like(tensor, device="cpu")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _recompute(model: nn.Module, path: str, name: str) -> Tensor:
    """A buffer that no checkpoint holds, such as a rotary embedding's frequencies.

    A model of transformers fills these in its `_init_weights`, which is run here on a copy.
    """
    parts = path.split(".")
    owners = (model.get_submodule(".".join(parts[:end])) for end in range(len(parts), -1, -1))
    initialize = next(filter(None, (getattr(x, "_init_weights", None) for x in owners)), None)
    if initialize is not None:
        module = copy.deepcopy(model.get_submodule(path))
        for key in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(key)) is not None:
                module._buffers[key] = _empty_like(buffer)
        empty = module.get_buffer(name)
        with torch.no_grad(), torch.device("cpu"):
            initialize(module)
        filled = module.get_buffer(name)
        if not filled.is_meta and (filled is not empty or version_of(filled) > 0):
            return filled
    raise ValueError(
        f"load_: {prefix_of(path)}{name} must have memory, since no checkpoint holds a buffer "
        "that is not persistent, got one on the meta device"
    )
