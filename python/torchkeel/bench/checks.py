"""Checks of results that no family's oracle covers, and of the memory that they hold."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from torchkeel.testing import tolerance


def require_finite(name: str, actual: Tensor) -> dict[str, object]:
    """For a result of which only a part is compared with the exact one."""
    if not actual.isfinite().all():
        raise tolerance.Mismatch(f"{name} is not finite")
    return {}


def share_beside_baseline(
    name: str, actual: Tensor, exact: Tensor, baseline: Tensor, ulp: Tensor
) -> float:
    """The oracles' rule, where the baseline's largest error counts for every element."""
    error = tolerance.distance(baseline, exact).max()
    if not error.isfinite():  # It would excuse anything.
        raise ValueError(f"the baseline of {name} is not finite on these inputs")
    allowed = tolerance.BASELINE_FACTOR * error + tolerance.ULPS * ulp
    return tolerance.share_of_tolerance(name, actual, exact, allowed)


def kept_bytes(make: Callable[[], object]) -> int:
    """What the GPU's tensors have asked for while the result lives, beyond what they had before."""

    def requested() -> int:  # The allocator may serve these with larger blocks.
        gc.collect()
        return int(torch.cuda.memory_stats().get("requested_bytes.all.current", 0))

    before, _result = requested(), make()
    return requested() - before
