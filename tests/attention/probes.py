"""Reads out what a traced expression computes, through the public API."""

import functools
import math

import torch

from torchkeel.attention import create_mask, flex_attention

HEAD_DIM = 64


def by_head(h, values):
    """`values[h]`. It puts many expressions in one program, since a GPU compiles each program."""
    result = values[0]
    for head, value in enumerate(values[1:], start=1):
        result = torch.where(h == head, value, result)
    return result


def values_and_slopes(functions, points, device):
    """Each function of the score and its derivative at `points`, which must be exact in bfloat16.

    With one key, a row's LSE is its modified score.
    """
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    query = torch.zeros(1, len(functions), len(points), HEAD_DIM, dtype=dtype, device=device)
    key = torch.zeros(1, len(functions), 1, HEAD_DIM, dtype=dtype, device=device)
    query[..., 0], key[..., 0] = points.to(device), 1

    def score_mod(score, b, h, q, k):
        return by_head(h, [function(score.clone()).float() for function in functions])

    query.requires_grad_()
    _, lse = flex_attention(query, key, torch.zeros_like(key), score_mod, scale=1, return_lse=True)
    (gradient,) = torch.autograd.grad(lse.sum(), query)
    return lse[0].detach().cpu().double(), gradient[0, ..., 0].cpu().double()


def matches(value, wanted, ulps):
    """A traced bool: whether `value` is `wanted`, or a float within `ulps` of a finite one."""
    assert value.dtype == wanted.dtype
    if not wanted.dtype.is_floating_point:
        return value == wanted
    epsilon = torch.finfo(wanted.dtype).eps
    if wanted.dtype is not torch.float64:
        value, wanted = value.float(), wanted.float()
    close = (abs(value - wanted) <= ulps * epsilon * abs(wanted).clamp(min=1)) & wanted.isfinite()
    return (value == wanted) | close | ((value != value) & (wanted != wanted))


def assert_tables(cases, device="cpu", ulps=0):
    """`cases` maps a name to an expression of (q, k) and the matrix that it should give."""
    ((rows, columns),) = {wanted.shape for _, wanted in cases.values()}
    # One table for each dtype, since a GPU kernel has room for only so many captures.
    by_dtype = {}
    for name, (_, wanted) in cases.items():
        by_dtype.setdefault(wanted.dtype, {})[name] = wanted
    tables = {dtype: torch.stack([*group.values()]).to(device) for dtype, group in by_dtype.items()}

    def mask_mod(b, h, q, k):
        results = []
        for name, (expression, wanted) in cases.items():
            element = tables[wanted.dtype][list(by_dtype[wanted.dtype]).index(name), q, k]
            results.append(matches(expression(q.clone(), k.clone()), element, ulps))
        return by_head(h, results)

    right = create_mask(mask_mod, 1, len(cases), rows, columns, device)[0].cpu()
    wrong = {name: (~kept).nonzero().tolist() for name, kept in zip(cases, right, strict=True)}
    assert not any(wrong.values()), {name: at[:8] for name, at in wrong.items() if at}


def one_by_one(expression, rows, columns):
    """The matrix of `expression`, run by torch on a pair of 0-dim tensors at a time."""
    pairs = [(q, k) for q in range(rows) for k in range(columns)]
    values = [expression(torch.tensor(q), torch.tensor(k)).clone() for q, k in pairs]
    return torch.stack(values).view(rows, columns)


def assert_as_torch(expression, rows=5, columns=5, ulps=0):
    assert_tables({"expression": (expression, one_by_one(expression, rows, columns))}, ulps=ulps)


@functools.cache
def samples(dtype, device="cpu"):
    """Twelve values that cover signs, ties, overflow and, for floats, everything not finite."""
    if dtype.is_floating_point:
        finite = [0.0, -0.0, 0.25, -0.5, 1.0, -1.0, 2.5, -3.0, 7.5]
        return torch.tensor([*finite, math.inf, -math.inf, math.nan], dtype=dtype, device=device)
    return torch.tensor([0, 1, -1, 2, -2, 3, 5, -7, 12, 63, 100, -127]).to(device, dtype)
