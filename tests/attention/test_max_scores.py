"""`AuxRequest(max_scores=True)` gives each row's greatest modified score."""

import math

import pytest
import torch
from operator_rules import compiled_whole
from reference import Shape, indices, random_inputs
from torch.nn.attention import flex_attention as torch_flex

from torchkeel.attention import AuxRequest, flex_attention
from torchkeel.testing.attention.workloads import alibi


def earlier(b, h, q, k):
    return k < q


@pytest.mark.parametrize(("score_mod", "scale"), [(None, 0.125), (None, -0.5), (alibi, 0.125)])
def test_max_scores_are_taken_after_the_modification_and_the_mask(device, score_mod, scale):
    query, key, value, *_ = random_inputs(Shape(150, 203, head_dim=64), device)
    scores = query.double() @ key.double().mT * scale
    at = indices(scores.shape, device)
    scores = score_mod(scores, *at) if score_mod else scores
    wanted = scores.where(earlier(*at), -math.inf).amax(-1).float()
    request = torch_flex.AuxRequest(max_scores=True)
    _, aux = flex_attention(
        query, key, value, score_mod, scale=scale, mask_mod=earlier, return_aux=request
    )
    assert aux.lse is None
    assert aux.max_scores[:, :, 0].isneginf().all()
    torch.testing.assert_close(aux.max_scores, wanted)


@pytest.mark.parametrize("compiled", [False, True])
def test_max_scores_have_no_gradient_and_change_nothing_else(device, compiled):
    def attend(query, max_scores):
        return flex_attention(query, key, value, return_aux=AuxRequest(True, max_scores))

    query, key, value, *_ = random_inputs(Shape(40, 50, head_dim=64), device)
    asking = compiled_whole(attend) if compiled else attend
    results = [asking(query.requires_grad_(), True), attend(query, False)]
    assert not results[0][1].max_scores.requires_grad
    with torch.no_grad():
        assert torch.equal(results[0][1].max_scores, attend(query, True)[1].max_scores)
    gradients = [torch.autograd.grad(out.sum() + aux.lse.sum(), query) for out, aux in results]
    torch.testing.assert_close(*gradients)


def test_no_keys_give_minus_infinity(device):
    tensors = random_inputs(Shape(5, 0, head_dim=64), device)[:3]
    _, aux = flex_attention(*tensors, return_aux=AuxRequest(max_scores=True))
    assert torch.equal(aux.max_scores, torch.full((2, 2, 5), -math.inf, device=device))


def test_passes_opcheck(device):
    leaves = [x.requires_grad_() for x in random_inputs(Shape(20, 30, head_dim=64), device)[:3]]
    arguments = "", [], *leaves, 0.125, None, 0, 0, None, 0.0, True
    torch.library.opcheck(torch.ops.torchkeel.flex_attention.default, arguments)
