"""The oracle agrees with PyTorch, accepts a sound kernel and rejects a broken one."""

import math

import pytest
import torch
from reference import Shape, indices, random_inputs
from torch.nn.functional import scaled_dot_product_attention

from torchkeel.testing.attention.oracle import Oracle, Results
from torchkeel.testing.attention.workloads import WORKLOADS, alibi, causal, even_heads_causal
from torchkeel.testing.tolerance import Mismatch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def pairs_of(inputs):
    return indices((*inputs.query.shape[:3], inputs.key.shape[2]))


def through_sdpa(inputs, bias):
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    output = scaled_dot_product_attention(*leaves, attn_mask=bias, enable_gqa=True)
    return Results(output, None, *torch.autograd.grad(output, leaves, inputs.grad_output))


def test_exact_results_are_those_of_autograd():
    shape = Shape(37, 50, heads=6, key_heads=2, head_dim=8, value_dim=5)
    inputs = random_inputs(shape, "cpu", grad_lse=True)

    def capped(score, b, h, q, k):
        return torch.tanh(score) * (h + 2) + b

    query, key, value = leaves = [x.double().requires_grad_() for x in inputs[:3]]
    scores = capped(query @ key.repeat_interleave(3, 1).mT * 0.3, *pairs_of(inputs))
    scores = scores.masked_fill(~causal(*pairs_of(inputs)), -math.inf)
    output, lse = scores.softmax(-1) @ value.repeat_interleave(3, 1), scores.logsumexp(-1)
    gradients = torch.autograd.grad((output, lse), leaves, [x.double() for x in inputs[3:]])

    exact = Oracle(inputs, capped, causal, scale=0.3).exact
    torch.testing.assert_close(tuple(exact), (output, lse, *gradients), rtol=1e-12, atol=1e-12)


def test_slice_sees_its_own_batch_and_head():
    inputs = random_inputs(Shape(9, 9, heads=3), "cpu")
    whole = Oracle(inputs, alibi, even_heads_causal).exact
    sliced = inputs._make(x if x is None else x[1:, 2:] for x in inputs)
    part = Oracle(sliced, alibi, even_heads_causal, origin=(1, 2)).exact
    torch.testing.assert_close(tuple(part), tuple(x[1:, 2:] for x in whole))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pytorch_kernel_is_accepted(dtype):
    for shape in Shape(1, 1), Shape(200, 1), Shape(200, 3), Shape(150, 200, heads=4, key_heads=2):
        inputs = random_inputs(shape, "cpu", dtype)
        bias = alibi(0, *pairs_of(inputs)).masked_fill(~causal(*pairs_of(inputs)), -math.inf)
        assert Oracle(inputs, alibi, causal).check(through_sdpa(inputs, bias)) <= 1


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_zeros_nan_and_a_tenth_too_much_are_rejected(workload):
    inputs = random_inputs(Shape(300, 300, batch=1, heads=1), "cpu", torch.bfloat16)
    oracle = Oracle(inputs, workload.score_mod, workload.mask_mod)
    for name, exact in oracle.exact._asdict().items():
        one_nan = exact.clone()
        one_nan.view(-1)[-1] = math.nan
        for wrong in torch.zeros_like(exact), one_nan, exact * 1.1:
            with pytest.raises(Mismatch, match=name):
                oracle.check(oracle.exact._replace(**{name: wrong}))


def test_mask_that_is_off_by_one_is_rejected():
    inputs = random_inputs(Shape(300, 300), "cpu", torch.bfloat16)
    wrong = Oracle(inputs, mask_mod=lambda b, h, q, k: (k < q) | ((k == q) & (q < 256))).exact
    with pytest.raises(Mismatch):
        Oracle(inputs, mask_mod=causal).check(wrong)


def test_huge_lse_in_one_row_excuses_no_other():
    inputs = random_inputs(Shape(4, 50), "cpu")
    oracle = Oracle(inputs, lambda score, b, h, q, k: torch.where(q == 0, -1e9, score))
    with pytest.raises(Mismatch, match="lse"):
        oracle.check(oracle.exact._replace(lse=oracle.exact.lse + 1e-3))
