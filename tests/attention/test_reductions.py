"""A reduction over a long captured row is a loop, with torch's values and gradients."""

import pytest
import torch
from autograd_reference import check
from probes import assert_tables, one_by_one
from reference import Shape, random_inputs

from torchkeel.attention import create_mask, explain


def whole_numbers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(0))


EXACT = {
    "dot": lambda rows, q, k: rows[q].float() @ rows[k].float(),
    "one axis": lambda rows, q, k: rows[q].sum() - rows[k, :17].double().mul(0.25).sum(),
    "distance": lambda rows, q, k: (rows[(q - k).abs()] * 2**40).sum(),
    "no axis": lambda rows, q, k: rows[0].float().sum() + rows[1, :32].float().mean() * q,
    "matrix": lambda rows, q, k: (rows[:3, 1::2] * rows[q, :20] + k).sum(),
    "nested": lambda rows, q, k: ((rows[q] - rows[k].sum()) * rows[k] - rows[q, :9].amax()).sum(),
    "extrema": lambda rows, q, k: (rows[q] * rows[k] + q).max() * (rows[q].float() - k).amin(),
    "any": lambda rows, q, k: ((rows[q] == 4) & (rows[k] == -4)).any(),
    "all": lambda rows, q, k: (rows[q] + rows[k] < 8).all(),
    "constant": lambda rows, q, k: torch.ones_like(rows[q]).sum() + k,
}


def test_loops_give_what_torch_gives(device):
    rows = whole_numbers(6, 40)
    moved = rows.to(device)
    cases = {
        name: (lambda q, k, f=f: f(moved, q, k), one_by_one(lambda q, k, f=f: f(rows, q, k), 6, 6))
        for name, f in EXACT.items()
    }
    assert_tables(cases, device)


def test_a_loop_along_one_axis_still_shows_the_empty_tiles(device):
    ends = torch.arange(1, 17, device=device) * 128
    x = random_inputs(Shape(512, 512, head_dim=64), device).query

    def same_document(b, h, q, k):
        return (ends <= q).sum() == (ends <= k).sum()

    assert explain(x, x, x, mask_mod=same_document).tiles_kept == 0.25
    wanted = torch.block_diag(*[torch.ones(128, 128, dtype=torch.bool, device=device)] * 4)
    assert torch.equal(create_mask(same_document, 1, 1, 512, 512, device)[0, 0], wanted)


def test_the_program_does_not_grow_with_the_row():
    x, table = torch.zeros(1, 1, 4, 8), torch.zeros(4, 1024)
    program = explain(x, x, x, lambda s, b, h, q, k: s + torch.dot(table[q], table[k])).program
    assert "score = s + sum(capture0[q, i] * capture0[k, i] for i < 1024)" in program


# Each has the length of its rows. They reduce the last dimension, so the reference can run them.
TRAINED = {
    "dot": (lambda s, t, h, q, k: s + (t[q] * t[k]).sum(-1), 1024),
    "inside a function": (lambda s, t, h, q, k: s * (t[q] * t[k] * t[h]).sum(-1).tanh(), 24),
    "by distance and by pair": (
        lambda s, t, h, q, k: s + (t[(q - k).abs()] * t[(q * k) % 150]).sum(-1),
        12,
    ),
    "on the score": (lambda s, t, h, q, k: (s.unsqueeze(-1) * t[k]).sin().sum(-1), 12),
    "nested": (
        lambda s, t, h, q, k: s + ((t[q] - t[q].mean(-1).unsqueeze(-1)) * t[k]).sum(-1) * t[h, 0],
        12,
    ),
    "in one branch": (lambda s, t, h, q, k: torch.where(q > k, (t[q] * t[k]).sum(-1), s), 12),
    "ties": (lambda s, t, h, q, k: s + (t[q] + t[k]).amax(-1) - t[k, :4].amin(-1), 12),
}


@pytest.mark.parametrize("name", TRAINED)
def test_gradients_are_accurate(device, name):
    formula, length = TRAINED[name]
    queries, keys = (20, 24) if length > 100 else (70, 150)
    inputs = random_inputs(Shape(queries, keys, batch=1, head_dim=64), device, grad_lse=True)
    table = whole_numbers(keys, length).to(device) / 16
    check(inputs, lambda t: lambda s, b, h, q, k: formula(s, t, h, q, k), [table])
