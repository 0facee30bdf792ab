"""Measures the second moments of the inputs of a block's dense layers."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from ._calibration import Call
from ._dense import is_dense, require_finite
from ._experts import run_experts
from ._grouped import split_groups
from ._sites import ExpertSite, Site

# An expert that few tokens chose would be fitted to those few. So each also gets this share of the
# average expert's moments.
_SHARED = 0.1


def measure(
    block: nn.Module, calls: list[Call], sites: list[Site], *, full: bool
) -> dict[Site, Tensor]:
    """`input.T @ input`, or unless `full` its diagonal, for each dense layer that `block` runs.

    The first dimension counts the layer's experts, and is 1 for a plain layer.
    """
    members = set(block.modules())
    sites = [site for site in sites if site.module in members and is_dense(site.layer)]
    moments: dict[Site, Tensor] = {}

    def accumulate(site: Site, groups: list[Tensor]) -> None:
        for index, rows in enumerate(group.float() for group in groups):
            if rows.numel() == 0:
                continue
            if site not in moments:
                moments[site] = rows.new_zeros(len(groups), *[rows.shape[1]] * (1 + full))
            with torch.autocast(rows.device.type, enabled=False):
                moments[site][index] += rows.T @ rows if full else rows.square().sum(0)

    def watch_layer(site: Site, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        (input,) = args or kwargs.values()
        accumulate(site, [input.flatten(0, -2) if input.ndim > 1 else input[None]])

    def watch_experts(experts: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        own = {x.projection: x for x in sites if isinstance(x, ExpertSite) and x.module is experts}

        def observe(name: str, input: Tensor, offsets: Tensor, sources: Tensor | None) -> None:
            if name in own:
                rows = input if sources is None else input[sources]
                accumulate(own[name], split_groups(rows, offsets))

        run_experts(experts, observe, *args, **kwargs)

    watchers: dict[nn.Module, Any] = {
        site.module: watch_experts
        if isinstance(site, ExpertSite)
        else functools.partial(watch_layer, site)
        for site in sites
    }
    with contextlib.ExitStack() as hooks:
        for module, watch in watchers.items():
            hooks.enter_context(module.register_forward_pre_hook(watch, with_kwargs=True))
        for call in calls if sites else ():
            call.run(block)
    for site, moment in moments.items():
        if len(moment) > 1:
            moment.add_(moment.mean(0), alpha=_SHARED)
        require_finite(moment[0], "sparsify_", f"the squared calibration input of {site.name}")
    return moments
