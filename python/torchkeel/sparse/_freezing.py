"""Freezes a model's trainable sparse layers, or makes its frozen ones trainable."""

from collections.abc import Callable

import torch
from torch import nn

from ._adapters import is_adapted
from ._dense import require_finite
from ._experts import has_hooks
from ._linear import SparseLinear
from ._sites import ExpertSite, Site
from ._state import require_unsharded
from ._trainable import TrainableSparseLinear


def to_switch(
    model: nn.Module,
    sites: list[Site],
    filter_fn: Callable[[nn.Module, str], bool] | None,
    *,
    trainable: bool,
) -> list[Site]:
    """The sparse layers that are not of the kind that was asked for. It checks that they can be."""
    kind = SparseLinear if trainable else TrainableSparseLinear
    chosen = [site for site in sites if isinstance(site.layer, kind) and not site.why_not]
    chosen = [site for site in chosen if not isinstance(site, ExpertSite)]
    chosen = [site for site in chosen if filter_fn is None or filter_fn(site.layer, site.name)]
    if chosen:
        require_unsharded(model, "sparsify_")
    for site in chosen:
        if type(layer := site.layer) is not kind or has_hooks(layer):
            raise ValueError(
                f"sparsify_: to be replaced, {site.name!r} must be a plain {kind.__name__} with no "
                "hooks. Remove them, or leave the layer out with filter_fn"
            )
        if isinstance(layer, TrainableSparseLinear):
            require_finite(layer._pruned_rows(), "sparsify_", f"{site.name}.weight")
    return chosen


def switch_(sites: list[Site], weight_dtype: torch.dtype, *, fast_accum: bool) -> None:
    """A layer keeps its own settings, except where those given are not the defaults."""

    def configured(layer: TrainableSparseLinear) -> TrainableSparseLinear:
        layer.fast_accum = layer.fast_accum or fast_accum
        if weight_dtype != torch.float8_e4m3fn:
            layer.weight_dtype = weight_dtype
        return layer

    with torch.inference_mode(False), torch.no_grad():
        for site in sites:
            if isinstance(layer := site.layer, TrainableSparseLinear):
                site.replace(configured(layer).freeze())
            elif isinstance(layer, SparseLinear):
                site.replace(configured(TrainableSparseLinear._thawed(layer)))


def require_no_adapters(sites: list[Site]) -> None:
    """peft would merge an adapter into the master weights, where the pattern drops half of it."""
    for site in sites:
        if is_adapted(site.model.get_submodule(site.name.rpartition(".")[0])):
            raise ValueError(
                f"sparsify_: a trainable layer must have no adapter, got one around {site.name!r}. "
                "Merge it first, or train the adapter around a frozen layer"
            )
