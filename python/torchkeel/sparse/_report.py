"""Says what share of a model's weights stayed dense, and why."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ._sites import ADAPTER, OUTPUT_HEAD, REJECTED, Site
from ._trainable import SPARSE_LAYERS

_EMBEDDING = "it is an embedding"
_EXPECTED = (_EMBEDDING, ADAPTER, OUTPUT_HEAD, REJECTED)
_SURPRISING_SHARE = 0.1  # Of the weights, dense for a reason that the caller may not expect.
_logger = logging.getLogger("torchkeel.sparse")


class _Dense(NamedTuple):
    name: str
    size: int
    reason: str


def report(model: nn.Module, sites: list[Site]) -> str:
    """Logs the summary that it returns, and warns if much stayed dense unasked."""
    dense = list(_dense_weights(model, sites))
    sparse = [site.layer for site in sites if isinstance(site.layer, SPARSE_LAYERS)]
    dense_size = sum(weight.size for weight in dense)
    total = max(1, dense_size + sum(layer.in_features * layer.out_features for layer in sparse))

    by_reason = defaultdict(list)
    for weight in dense:
        by_reason[weight.reason].append(weight)
    shares = {reason: sum(w.size for w in group) / total for reason, group in by_reason.items()}
    lines = [f"sparsify_: {dense_size / total:.1%} of the weights stayed dense"]
    for reason in sorted(shares, key=shares.__getitem__, reverse=True):
        first, *others = by_reason[reason]
        more = f" and {len(others)} more" if others else ""
        lines.append(f"{shares[reason]:7.1%} in {first.name!r}{more}: {reason}")
    summary = "\n".join(lines)

    _logger.info("%s", summary)
    if sum(shares[reason] for reason in shares if reason not in _EXPECTED) > _SURPRISING_SHARE:
        warnings.warn(summary, stacklevel=3)
    return summary


def _dense_weights(model: nn.Module, sites: list[Site]) -> Iterator[_Dense]:
    """Each parameter of two or more dimensions. A tied one counts where it comes first."""
    reasons: dict[object, str | None] = {
        key: site.why_not for site in sites for key in site.weight_keys
    }
    reasons |= {site.layer: site.why_not for site in sites}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.ndim < 2:
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, SPARSE_LAYERS):
            continue
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            reason = _EMBEDDING
        elif name not in reasons and parameter.ndim == 3 and "experts" in name:
            reason = "it holds fused experts that lack transformers' experts interface"
        else:
            reason = reasons.get(name) or reasons.get(owner) or "it is not a linear layer's"
        yield _Dense(name, parameter.numel(), reason)
