"""Chooses which two of every four weights to keep.

A weight is `[out_features, in_features]`. The calibrated methods take a stack of them, one for each
expert, with a stack of their inputs' moments.
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 4
_PANEL = 128  # Columns whose errors reach the rest of the weight in one matrix product.
_HESSIAN_ELEMENTS = 2**28  # Of the experts that are pruned together.
_DAMPINGS = (0.01, 0.1, 1.0)  # Of the Hessian's mean diagonal, tried in turn.


def is_two_of_four(weight: Tensor) -> bool:
    """Whether no group of four columns has more than two values."""
    # The low seven bits of an FP8 number are its magnitude.
    is_value = (weight.view(torch.uint8) & 0x7F if weight.itemsize == 1 else weight) != 0
    return bool((_grouped(is_value).sum(-1, dtype=torch.uint8) <= 2).all())


def prune_magnitude(weight: Tensor) -> Tensor:
    """Keeps the largest weights."""
    return weight * _best_two(weight.abs())


def prune_wanda(weights: Tensor, input_squares: Tensor) -> Tensor:
    """Keeps the largest products of a weight and the norm of its input (Sun et al., 2023)."""
    return weights * _best_two(weights.abs() * input_squares.sqrt()[:, None])


def prune_sparsegpt(weights: Tensor, hessians: Tensor) -> Tensor:
    """Prunes from left to right, and lets the later columns make up for what was removed.

    This is the method of Frantar and Alistarh (2023). A Hessian is `input.T @ input`.
    """
    count, _, in_features = weights.shape
    at_once = max(1, _HESSIAN_ELEMENTS // in_features**2)
    columns = weights.mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for first in range(0, count, at_once):
        some, factor = (
            columns[first : first + at_once],
            _inverse_factor(hessians[first : first + at_once]),
        )
        for start in range(0, in_features, _PANEL):
            panel, rest = slice(start, start + _PANEL), slice(start + _PANEL, None)
            errors = _prune_panel_(some[:, panel], factor[:, panel, panel])
            some[:, rest].baddbmm_(factor[:, panel, rest].mT, errors, alpha=-1)
    return columns.mT.contiguous()


def _prune_panel_(columns: Tensor, factor: Tensor) -> Tensor:
    """Prunes `columns` in place. Returns what was removed, over the factor's diagonal."""
    errors = torch.empty_like(columns)
    diagonal = factor.diagonal(dim1=1, dim2=2)[..., None]
    for start in range(0, columns.shape[1], GROUP):
        group = slice(start, start + GROUP)
        keep = _best_two((columns[:, group] / diagonal[:, group]).abs().mT)
        for index, kept in enumerate(keep.unbind(2), start):
            errors[:, index] = columns[:, index].masked_fill(kept, 0) / diagonal[:, index]
            columns[:, index].mul_(kept)
            shares = factor[:, index, index + 1 :, None]
            columns[:, index + 1 :].addcmul_(shares, errors[:, index, None], value=-1)
    return errors


def _inverse_factor(hessians: Tensor) -> Tensor:
    """The upper triangular U for which `U.T @ U` inverts the damped Hessian, up to a scale."""
    identity = torch.eye(hessians.shape[1], dtype=hessians.dtype, device=hessians.device)
    means = hessians.diagonal(dim1=1, dim2=2).mean(1).clamp(min=torch.finfo(hessians.dtype).tiny)
    for damping in _DAMPINGS:
        # Factoring the reversed matrix gives H = R @ R.T with an upper R, whose inverse is U.
        damped = hessians.flip(1, 2).div_(means[:, None, None]).add_(identity, alpha=damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any():
            factor: Tensor = torch.linalg.solve_triangular(lower.flip(1, 2), identity, upper=True)
            return factor
    raise ValueError("sparsify_: the Hessian of the calibration inputs must be positive definite")


def _best_two(scores: Tensor) -> Tensor:
    """A mask of each group's two highest scores, none negative. The earlier column wins a tie."""
    groups = _grouped(scores)
    # Six comparisons are much faster than topk, and need no int64 indices.
    defeats = torch.zeros_like(groups, dtype=torch.uint8)
    for earlier, later in itertools.combinations(range(GROUP), 2):
        later_wins = groups[..., later] > groups[..., earlier]
        defeats[..., earlier].add_(later_wins)
        defeats[..., later].add_(~later_wins)
    return (defeats < 2).flatten(-2)[..., : scores.shape[-1]]


def _grouped(matrix: Tensor) -> Tensor:
    *rows, columns = matrix.shape
    if padding := -columns % GROUP:
        matrix = pad(matrix, (0, padding))
    return matrix.reshape(*rows, (columns + padding) // GROUP, GROUP)
