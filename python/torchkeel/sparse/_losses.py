"""How far a student's outputs are from its teacher's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from torchkeel._internals import pytree


def relative_error(output: Any, target: Any) -> Tensor | None:
    """The squared error of each row, over its squared length. None if no output can be trained."""
    pairs = zip(pytree.tree_leaves(output), pytree.tree_leaves(target), strict=True)
    errors = [
        _row_errors(ours, theirs.to(ours.device)).mean()
        for ours, theirs in pairs
        if isinstance(ours, Tensor) and ours.requires_grad and ours.ndim > 0 and ours.numel() > 0
    ]
    return torch.stack(errors).sum() if errors else None


def divergence(logits: Tensor, target: Tensor) -> Tensor:
    """Kullback and Leibler's, of the distributions of a language model's tokens."""
    ours, theirs = (
        scores.flatten(0, -2).log_softmax(-1, dtype=torch.float32)
        for scores in (logits, target.to(logits.device))
    )
    return kl_div(ours, theirs, reduction="batchmean", log_target=True)


def _row_errors(output: Tensor, target: Tensor) -> Tensor:
    # A few tokens of a language model are a thousand times as long as the rest, and would be all
    # that a plain mean sees. Short rows count as typical ones, or they would be all that this sees.
    lengths = target.float().square().sum(-1)
    typical = lengths.flatten().sort().values[lengths.numel() // 2]
    floor = torch.where(typical > 0, typical, 1)
    return (output.float() - target.float()).square().sum(-1) / lengths.maximum(floor)
