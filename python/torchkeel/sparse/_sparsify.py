"""Prunes, quantises and packs the linear layers of a whole model."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ._batches import calls_of
from ._calibration import find_blocks, record, repeatable
from ._dense import is_dense, output_heads, quantizable, require_finite, weight_of
from ._freezing import require_no_adapters, switch_, to_switch
from ._functions import quantize_rows
from ._linear import SparseLinear, require_fp8
from ._moments import measure
from ._progress import progress_bar, watched_console
from ._pruning import is_two_of_four, prune_magnitude, prune_sparsegpt, prune_wanda
from ._report import report
from ._sites import OUTPUT_HEAD, REJECTED, ExpertSite, Site, find_sites, watch_weights
from ._trainable import TrainableSparseLinear

_Model = TypeVar("_Model", bound=nn.Module)
_METHODS = ("auto", "magnitude", "wanda", "sparsegpt")
_logger = logging.getLogger("torchkeel.sparse")


def sparsify_(
    model: _Model,
    method: str = "auto",
    calibration: Iterable[Any] | None = None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    *,
    trainable: bool = False,
    weight_dtype: torch.dtype = torch.float8_e4m3fn,
    fast_accum: bool = False,
    progress: bool = True,
) -> _Model:
    """Replaces the model's linear layers with `SparseLinear`, in place, and returns the model.

    The fused experts of a transformers model become `SparseExperts`.

    Args:
        method: "sparsegpt", "wanda" or "magnitude", from the most accurate to the least. "auto" is
            SparseGPT if there is calibration. Otherwise it takes only weights that are already 2:4.
        calibration: Typical inputs, which SparseGPT and Wanda need. Each batch is a tensor, a
            tuple of arguments or a dict of keyword arguments for the model. The padding that an
            `attention_mask` marks is left out.
        filter_fn: `(layer, name) -> bool`, true for the layers to convert. By default, all but the
            output head. Layers that cannot be replaced safely stay dense either way, and the
            logger `torchkeel.sparse` says why.
        trainable: Makes `TrainableSparseLinear` layers instead, also of those that are sparse
            already. After training, `sparsify_(model)` freezes them, and changes no other layer.
        weight_dtype: `torch.float8_e4m3fn`, or `torch.float8_e5m2`, which has less precision.
        fast_accum: Lets a GPU sum in its tensor cores' short accumulator throughout, which is
            faster and less accurate.
        progress: Shows a progress bar, and then what stayed dense, if stderr is a terminal.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"sparsify_: model must be an nn.Module, got {type(model).__name__}")
    method = _resolve(method, calibration)
    require_fp8(weight_dtype, "sparsify_")
    sites = find_sites(model)
    switched = to_switch(model, sites, filter_fn, trainable=trainable)
    selected = (
        []
        if switched and method == "auto"
        else _select(model, sites, filter_fn, trainable=trainable)
    )
    for site in selected:
        _require_convertible(site, method)
    if trainable:
        require_no_adapters(selected + switched)
    switch_(switched, weight_dtype, fast_accum=fast_accum)
    if not selected:
        return model

    console = watched_console() if progress else None
    title = "Quantising" if method == "auto" else f"Pruning ({method})"
    with (
        torch.inference_mode(False),  # Adapters could not be trained over inference tensors.
        torch.no_grad(),
        repeatable(model),
        progress_bar(console, title, len(selected)) as advance,
        _warn_if_interrupted(selected),
    ):
        if method == "magnitude" or calibration is None:
            layers: Iterable[tuple[Site, Tensor | None]] = ((site, None) for site in selected)
        else:
            layers = _calibrate(model, selected, calibration, full=method == "sparsegpt")
        for site, moments in layers:
            weight = _prune(quantizable(weight_of(site.layer)), moments)
            if trainable:
                options = {"weight_dtype": weight_dtype, "fast_accum": fast_accum}
                site.replace(TrainableSparseLinear._replacing(site.layer, weight, **options))
            else:
                quantized, scale = quantize_rows(weight, weight_dtype)
                site.replace(SparseLinear.from_quantized(quantized, scale, fast_accum=fast_accum))
            advance()
    summary = report(model, sites)
    if console:
        console.out(summary, highlight=False)
    return model


def _resolve(method: str, calibration: Iterable[Any] | None) -> str:
    """The method to run. "auto" remains only where there is no calibration."""
    if method not in _METHODS:
        raise ValueError(f"sparsify_: method must be one of {_METHODS}, got {method!r}")
    if calibration is not None and method == "auto":
        method = "sparsegpt"
    if calibration is not None and method == "magnitude":
        warnings.warn(
            'sparsify_: "magnitude" makes no use of calibration. Leave out the method to prune '
            "with SparseGPT, which does, and is far more accurate",
            stacklevel=3,
        )
    lacks_batches = calibration is None or isinstance(calibration, Mapping | Tensor | str)
    if method in ("wanda", "sparsegpt") and lacks_batches:
        raise ValueError(
            f"sparsify_: {method} needs calibration to be an iterable of batches, such as a list, "
            f"got {type(calibration).__name__}"
        )
    return method


def _select(
    model: nn.Module,
    sites: list[Site],
    filter_fn: Callable[[nn.Module, str], bool] | None,
    *,
    trainable: bool,
) -> list[Site]:
    """The layers to convert. The other dense ones are given their reasons."""
    dense = [site for site in sites if is_dense(site.layer)]
    heads = output_heads(model) if filter_fn is None else set()
    for site in dense:
        if site.layer in heads:
            site.why_not = site.why_not or OUTPUT_HEAD
        elif filter_fn is not None and not filter_fn(site.layer, site.name):
            site.why_not = REJECTED
        elif trainable and isinstance(site, ExpertSite):
            site.why_not = site.why_not or "fused experts cannot be trained under the pattern"
        if site.why_not:
            _logger.info("%r stays dense: %s", site.name, site.why_not)
    selected = [site for site in dense if not site.why_not]
    if not selected:
        why = f"; {dense[0].name!r} stays dense because {dense[0].why_not}" if dense else ""
        why += "; the sparse layers stay as they are" if len(dense) < len(sites) else ""
        warnings.warn(f"sparsify_: found no layer to convert{why}", stacklevel=3)
    return selected


def _require_convertible(site: Site, method: str) -> None:
    weight = weight_of(site.layer)
    require_finite(weight, "sparsify_", site.weight_keys[0])
    if method == "auto" and not is_two_of_four(weight):
        raise ValueError(
            f"sparsify_: {site.weight_keys[0]} is not 2:4, so it has to be pruned. Pass "
            'calibration= with typical inputs, to prune with SparseGPT. method="magnitude" needs '
            "none, but ruins a model that is not trained again"
        )


def _prune(weight: Tensor, moments: Tensor | None) -> Tensor:
    if is_two_of_four(weight):
        return weight
    if moments is None:
        return prune_magnitude(weight)
    with torch.autocast(weight.device.type, enabled=False):
        weights = weight.reshape(len(moments), -1, weight.shape[1])
        return (prune_wanda if moments.ndim == 2 else prune_sparsegpt)(weights, moments).flatten(
            0, 1
        )


def _calibrate(
    model: nn.Module, sites: list[Site], batches: Iterable[Any], *, full: bool
) -> Iterator[tuple[Site, Tensor | None]]:
    """Each site with the moments of its input. The caller replaces it before taking the next."""
    names = find_blocks(model, sites)
    with watch_weights(sites):
        inputs = (call for batch in batches for call in calls_of(model, batch, "sparsify_"))
        blocks = record(model, names, inputs)
    sites = [site for site in sites if not site.why_not]
    if not blocks:
        raise ValueError("sparsify_: calibration must have a batch that reaches a linear layer")
    for name, calls in blocks.items():
        moments = measure(model.get_submodule(name), calls, sites, full=full)
        while moments:
            yield moments.popitem()
        for call in calls:
            call.finish(model.get_submodule(name))
    yield from ((site, None) for site in _settle_unreached(sites))


def _settle_unreached(sites: list[Site]) -> list[Site]:
    """Of the layers that no batch reached, those that need no pruning. The others stay dense."""
    unreached = [site for site in sites if is_dense(site.layer)]
    if dense := [site for site in unreached if not is_two_of_four(weight_of(site.layer))]:
        for site in dense:
            site.why_not = "no calibration batch reaches it"
        warnings.warn(
            f"sparsify_: calibration did not reach {len(dense)} of the layers, such as "
            f"{dense[0].name!r}, so they stay dense. Another call can convert them",
            stacklevel=4,
        )
    return [site for site in unreached if not site.why_not]


@contextlib.contextmanager
def _warn_if_interrupted(sites: list[Site]) -> Iterator[None]:
    """Dense weights are freed on the way, so a failure cannot be undone. It must not be missed."""
    try:
        yield
    except BaseException:
        if done := sum(not is_dense(site.layer) for site in sites):
            warnings.warn(
                f"sparsify_ stopped after converting {done} of {len(sites)} layers, whose dense "
                "weights are gone. The model still runs, and another call converts the rest.",
                stacklevel=4,
            )
        raise
