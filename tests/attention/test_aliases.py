"""An in-place change reaches the values that would share its memory, and no others."""

import pytest
import torch
from probes import assert_as_torch, assert_tables, values_and_slopes

GRID = torch.arange(60).view(5, 3, 4)


def folded(value):
    """One number that shows a change to any element."""
    return (value * GRID[0].flatten()[: value.numel()].view(value.shape).add(1)).sum()


def changing(make, alias, changed):
    """Changes a value or its `alias` in place, and reads both."""

    def expression(q, k):
        base = make(q)
        view = alias(base)
        target = base if changed == "base" else view
        target *= 3
        target += k
        return folded(base) * 10_000 + folded(view)

    return expression


OF_ONE_VALUE = {
    "detach": lambda x: x.detach(),
    "torch.detach": torch.detach,
    "contiguous": lambda x: x.contiguous(),
    "plus": lambda x: +x,
    "ellipsis": lambda x: x[...],
    "no indices": lambda x: x[()],
    "unsqueeze": lambda x: x.unsqueeze(0),
    "same dtype": lambda x: x.long().to(x.device).type_as(x),
    "other dtype": lambda x: x.int(),
    "clone": lambda x: x.clone(),
}
OF_A_MATRIX = {
    "element": lambda x: x[1, -2],
    "row": lambda x: x[-1],
    "column": lambda x: x[..., 1],
    "stepped slice": lambda x: x[1:, 1::2],
    "view of a view": lambda x: x[:2].detach()[1][1:],
    "contiguous row": lambda x: x[:, :2][1].contiguous(),
    "strided row": lambda x: x[:, 1].contiguous(),
}


def unpacked(q, k):
    row = GRID[q, 0, :2].clone()
    x, y = row
    tail = row[1:]
    x -= k
    y *= x
    return row[0] * 10_000 + tail[0] * 100 + y


ALIASES = {
    f"{name}, {changed}": changing(make, alias, changed)
    for make, aliases in ((lambda q: q + 1, OF_ONE_VALUE), (lambda q: GRID[q] + 1, OF_A_MATRIX))
    for name, alias in aliases.items()
    for changed in ("base", "view")
} | {"unpacked": unpacked}


@pytest.mark.parametrize("name", ALIASES)
def test_aliases_give_what_torch_gives(name):
    assert_as_torch(ALIASES[name])


def test_a_tensor_as_an_index_gives_a_copy_as_in_flex_attention():
    def expression(q, k):
        row = GRID[q, 0]
        element = row[k]
        row *= 2
        return element + GRID[q, 0, k]

    assert_tables({"copies": (expression, 2 * GRID[:, 0])})


def detached_then_scaled(s):
    x = s * 1
    y = x.detach()
    x *= 2
    return y * s


def scaled_through_detach(s):
    x = s * 3
    x.detach().mul_(2)
    return x


def detached_gains_a_gradient(s):
    x = s * 3
    y = x.detach()
    y += s
    x += 1
    return x + 10 * y


def test_a_detached_alias_shares_the_value_but_not_the_derivative(device):
    functions = [detached_then_scaled, scaled_through_detach, detached_gains_a_gradient]
    points = torch.tensor([-2, 0, 0.5, 3], dtype=torch.float64, requires_grad=True)
    values, slopes = values_and_slopes(functions, points.detach(), device)
    for function, value, slope in zip(functions, values, slopes, strict=True):
        wanted = function(points)
        (wanted_slope,) = torch.autograd.grad(wanted.sum(), points)
        torch.testing.assert_close(value.float(), wanted.float())
        torch.testing.assert_close(slope.float(), wanted_slope.float())
