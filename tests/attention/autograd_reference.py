"""Plain attention through autograd, for what the oracle lacks: trainable captures and dropout.

The tolerance follows the oracle's rule: twice the error of a baseline, plus a few ulps.
"""

import math

import torch
from dropout_reference import next_mask
from poison import poison_free_memory
from reference import indices

from torchkeel.attention import flex_attention
from torchkeel.testing.tolerance import BASELINE_FACTOR, ULPS, rms, share_of_tolerance

NAMES = ["output", "lse", "grad_query", "grad_key", "grad_value"]


def differentiate(attend, inputs, parameters=()):
    """The results of `attend(query, key, value, *parameters)`, then each argument's gradient."""
    leaves = [x.detach().requires_grad_() for x in (*inputs[:3], *parameters)]
    output, lse = attend(*leaves)
    gradients = torch.autograd.grad((output, lse), leaves, inputs[3:])
    return [output.detach(), lse.detach(), *gradients]


def fused(make_score_mod=None, **options):
    """`flex_attention` for `differentiate`. `make_score_mod` takes the parameters."""

    def attend(query, key, value, *parameters):
        score_mod = make_score_mod and make_score_mod(*parameters)
        return flex_attention(
            query, key, value, score_mod, enable_gqa=True, return_lse=True, **options
        )

    return attend


def check(inputs, make_score_mod=None, parameters=(), mask_mod=None):
    poison_free_memory(inputs.query.device)
    results = differentiate(fused(make_score_mod, mask_mod=mask_mod), inputs, parameters)
    assert_matches(results, inputs, make_score_mod, parameters, mask_mod)


def check_dropout(p, attend, inputs, make_score_mod=None, parameters=(), mask_mod=None):
    """`attend` drops a share `p` of the pairs."""
    torch.manual_seed(5)
    results = differentiate(attend, inputs, parameters)
    torch.manual_seed(5)
    kept = next_mask((*inputs.query.shape[:3], inputs.key.size(2)), p, inputs.query.device)
    assert_matches(results, inputs, make_score_mod, parameters, mask_mod, kept.float() / (1 - p))


def assert_matches(results, inputs, make_score_mod=None, parameters=(), mask_mod=None, factors=1):
    """`factors` multiply the softmax's weights."""
    dtype = inputs.query.dtype
    problem = inputs, make_score_mod, parameters, mask_mod, factors
    baseline, _ = _plain(*problem, torch.float32, dtype)
    exact, spreads = _plain(*problem, torch.float64, torch.float64)
    dot_ulp = torch.finfo(torch.float32).eps * math.sqrt(inputs.query.size(3))
    names = NAMES + [f"the gradient of parameter {n}" for n in range(len(parameters))]
    for name, actual, rough, wanted, spread in zip(
        names, results, baseline, exact, spreads, strict=True
    ):
        assert actual.shape == wanted.shape, name
        assert torch.equal(actual.isneginf(), wanted.isneginf()), name
        actual, rough, wanted = (x.nan_to_num(math.nan, neginf=0) for x in (actual, rough, wanted))
        size = wanted.abs() + spread
        ulp = dot_ulp + max(torch.finfo(dtype).eps, torch.finfo(actual.dtype).eps)
        tolerance = BASELINE_FACTOR * (rough - wanted).abs().max()
        tolerance = tolerance + ULPS * ulp * (size + rms(size))
        share_of_tolerance(name, actual, wanted, tolerance)


def _plain(inputs, make_score_mod, parameters, mask_mod, factors, dtype, products):
    """The results, and the size that each gradient would have if its terms had random signs."""

    def product(left, right):
        return (left.to(products).to(dtype) @ right.to(products).to(dtype)).to(products).to(dtype)

    leaves = [x.detach().to(dtype).requires_grad_() for x in (*inputs[:3], *parameters)]
    query, key, value, *parameters = leaves
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    modified = product(query, key.mT) * query.size(3) ** -0.5
    shape, device = modified.shape, query.device
    at = indices(shape, device)
    if make_score_mod:
        modified = make_score_mod(*parameters)(modified, *at)
    scores = modified if mask_mod is None else modified.where(mask_mod(*at), -math.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)
    output = product(weights * factors, value)
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    incoming = [x.to(dtype) for x in inputs[3:]]
    gradients = torch.autograd.grad((output, lse), leaves, incoming, retain_graph=True)

    # As in the oracle, a scale must stay put when the terms of a gradient happen to cancel.
    terms = weights.detach() * rms(incoming[0]) * rms(value.detach()) * math.sqrt(value.size(3))

    def with_random_signs(seed):
        signs = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).sign().to(device)
        return torch.autograd.grad(
            modified, leaves, terms * signs, retain_graph=True, materialize_grads=True
        )

    draws = [with_random_signs(seed) for seed in range(2)]
    spreads = [torch.hypot(*sums) / math.sqrt(2) for sums in zip(*draws, strict=True)]
    return [output.detach(), lse.detach(), *gradients], [0, 0, *spreads]
