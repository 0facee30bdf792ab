"""The dense layers that a `SparseLinear` can stand in for."""

import torch
from torch import Tensor, nn

_TASK_HEADS = ("classifier", "qa_outputs", "score")  # As transformers names them.


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' `Conv1D`: a linear layer whose weight is stored transposed."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def is_dense(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def weight_of(module: nn.Module) -> Tensor:
    """A dense layer's weight, as `[out_features, in_features]`. Groups follow one another."""
    weight = module.weight
    assert isinstance(weight, Tensor)
    if weight.ndim == 3:
        return (weight.mT if module.transposed else weight).detach().flatten(0, 1)
    return weight.detach().T if is_conv1d(module) else weight.detach()


def bias_of(module: nn.Module) -> Tensor | None:
    return module.bias if isinstance(module.bias, Tensor) else None


def quantizable(weight: Tensor) -> Tensor:
    """`weight` in a dtype that `quantize_rows` takes."""
    return weight if weight.dtype in (torch.bfloat16, torch.float16) else weight.float()


def require_finite(tensor: Tensor, operator: str, name: str) -> None:
    if tensor.is_meta:
        raise ValueError(f"{operator}: {name} must hold data, got a tensor on the meta device")
    finite = quantizable(tensor).isfinite()
    if not finite.all():
        index = (~finite).nonzero()[0].tolist()
        value = tensor[tuple(index)].item()
        raise ValueError(f"{operator}: {name} must be finite, got {value} at {index}")


def output_heads(model: nn.Module) -> set[nn.Module]:
    """The layers that give the logits of a model of transformers, however it is wrapped."""
    heads = []
    for module in model.modules():
        if callable(get_head := getattr(module, "get_output_embeddings", None)):
            heads += [get_head(), *map(module._modules.get, _TASK_HEADS)]
    return {layer for head in heads if isinstance(head, nn.Module) for layer in head.modules()}
