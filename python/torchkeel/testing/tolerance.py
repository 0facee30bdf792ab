"""The rule that every family's oracle applies.

An error against float64 may be twice that of a plain baseline in the same precision, plus a few
ulps. Each oracle says what its baseline and its ulp are. NaN always fails.
"""

import math

import torch
from torch import Tensor

BASELINE_FACTOR = 2
ULPS = 4


class Mismatch(AssertionError):
    """A result is further from the exact one than the tolerance allows."""


def distance(actual: Tensor, exact: Tensor) -> Tensor:
    """Zero between equal infinities, and infinite from NaN."""
    actual = actual.double()
    error = (actual - exact).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    return torch.where(actual == exact, 0, error)


def rms(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt()


def share_of_tolerance(name: str, actual: Tensor, exact: Tensor, tolerance: Tensor) -> float:
    """The largest error as a share of its element's tolerance. Raises Mismatch above 1."""
    if actual.shape != exact.shape:
        raise Mismatch(f"{name} has shape {list(actual.shape)}, not {list(exact.shape)}")
    actual, tolerance = actual.detach().to(exact.device), tolerance.expand_as(exact)
    error = distance(actual, exact)
    shares = torch.where(error == 0, 0, error / tolerance).nan_to_num(nan=math.inf)
    worst = float(shares.max()) if shares.numel() else 0.0
    if worst > 1:
        at = tuple(int(i) for i in torch.unravel_index(shares.argmax(), shares.shape))
        raise Mismatch(
            f"{name}{list(at)} is {actual[at].item():.8g}, not {exact[at].item():.8g} "
            f"± {tolerance[at].item():.2g} ({int((shares > 1).sum())} of {shares.numel()} "
            f"elements of {name} are wrong)"
        )
    return worst
