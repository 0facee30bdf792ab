"""Dropout keeps the documented pairs, and follows torch's generator."""

import functools

import pytest
import torch
from autograd_reference import assert_matches, check_dropout, differentiate, fused
from dropout_reference import WORD, next_mask, philox
from operator_rules import captured, compiled_whole
from reference import Shape, default_dtype, random_inputs
from torch.utils.checkpoint import checkpoint

from torchkeel.attention import explain, flex_attention
from torchkeel.testing.attention.workloads import alibi, causal

P = 0.3


def inputs_on(device, queries=150, keys=203):
    return random_inputs(Shape(queries, keys, 2, 4, 2, head_dim=64), device, grad_lse=True)


def mask_reader(device, p=P):
    """A function that attends evenly to one-hot values, so that its output shows the mask."""
    query = torch.zeros(2, 3, 150, 128, dtype=default_dtype(device), device=device)
    value = torch.eye(128).to(query).repeat(2, 3, 1, 1)
    return lambda: flex_attention(query, value, value, dropout_p=p) != 0


def test_the_reference_gives_philoxs_published_answer(device):
    zeros = torch.zeros(4, dtype=torch.int64, device=device)
    assert philox(zeros, (0, 0)) == (0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48)


@pytest.mark.parametrize("p", [1e-12, 0.1, 0.5, 0.97, 1.0])
def test_each_call_keeps_the_pairs_that_the_generator_decides(device, p):
    read = mask_reader(device, p)
    torch.manual_seed(0)
    masks = [read(), read()]
    torch.manual_seed(0)
    for mask in masks:
        assert torch.equal(mask, next_mask(mask.shape, p, device))
        assert mask.float().mean().item() == pytest.approx(1 - p, abs=0.01)


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (9, 2), (150, 203), (257, 129)])
def test_results_and_gradients_match_the_rebuilt_mask(device, queries, keys):
    inputs = inputs_on(device, queries, keys)
    check_dropout(P, fused(dropout_p=P), inputs)
    check_dropout(
        P, fused(lambda: alibi, mask_mod=causal, dropout_p=P), inputs, lambda: alibi, (), causal
    )


@pytest.mark.sanitizer
def test_a_learned_bias_gets_the_gradient_of_the_kept_pairs(device):
    def bias(table):
        return lambda s, b, h, q, k: s + table[q - k]

    table = torch.linspace(-2, 2, 400, device=device)
    check_dropout(P, fused(bias, dropout_p=P), inputs_on(device), bias, [table])


def test_the_lse_is_that_of_the_undropped_scores(device):
    tensors = inputs_on(device)[:3]
    torch.testing.assert_close(fused(dropout_p=P)(*tensors)[1], fused()(*tensors)[1])


def test_dropping_everything_gives_zeros(device):
    inputs = inputs_on(device)
    inputs.grad_lse.zero_()
    output, _, *gradients = differentiate(fused(dropout_p=1), inputs)
    assert not any(tensor.any() for tensor in (output, *gradients))


def test_no_dropout_and_explain_leave_the_generator_alone(device):
    x = inputs_on(device).query
    torch.manual_seed(0)
    wanted = torch.rand(4, device=device)
    torch.manual_seed(0)
    flex_attention(x, x, x, dropout_p=0)
    explain(x, x, x, dropout_p=P)
    assert torch.equal(torch.rand(4, device=device), wanted)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_with_the_same_mask(device, reentrant):
    inputs, attend = inputs_on(device), fused(dropout_p=P)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    torch.manual_seed(5)
    results = checkpoint(attend, *leaves, use_reentrant=reentrant)
    torch.autograd.backward(results, inputs[3:])
    torch.manual_seed(5)
    factors = next_mask((2, 4, 150, 203), P, device).float() / (1 - P)
    assert_matches([*results, *[leaf.grad for leaf in leaves]], inputs, factors=factors)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_torch_compile_draws_as_eager_does(device, checkpointed):
    attend = fused(dropout_p=P)
    if checkpointed:
        attend = functools.partial(checkpoint, attend, use_reentrant=False)
    # By default torch gives a recomputed draw on a GPU a generator of its own.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        check_dropout(P, compiled_whole(attend), inputs_on(device))


def test_compiled_checkpointing_recomputes_with_the_same_mask(device):
    attend = functools.partial(checkpoint, fused(dropout_p=P), use_reentrant=False)
    attend = compiled_whole(attend)
    query, key = inputs_on(device, queries=64, keys=64)[:2]
    # With identities for the values and the gradient, each pass shows its weights.
    identity = torch.eye(64, dtype=query.dtype, device=device).expand(2, 4, 64, 64)
    value = identity.clone().requires_grad_()
    weights, _ = attend(query, key.repeat_interleave(2, dim=1), value)
    (recomputed,) = torch.autograd.grad(weights, value, identity)
    assert (weights == 0).float().mean().item() == pytest.approx(P, abs=0.02)
    assert torch.equal(weights == 0, recomputed.mT == 0)


def replayable(function, device):
    """`function` as a CUDA graph. On the CPU, itself."""
    if device == "cpu":
        return function
    function()
    graph, result = captured(function)
    return lambda: graph.replay() or result.clone()


def test_each_replay_of_a_graph_draws_a_new_mask(device):
    read = mask_reader(device)
    replay = replayable(read, device)
    torch.manual_seed(0)
    first, second = replay(), replay()
    torch.manual_seed(0)
    assert torch.equal(replay(), first)
    assert (first != second).float().mean().item() == pytest.approx(2 * P * (1 - P), abs=0.01)


def test_passes_opcheck(device):
    *tensors, grad_output, grad_lse = inputs_on(device, 20, 30)
    dropout = torch.tensor([1, WORD], device=device), P
    operators, options = torch.ops.torchkeel, (0.125, None, 0, 0)
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    torch.library.opcheck(operators.flex_attention.default, ("", [], *leaves, *options, *dropout))

    inputs = "", [], *tensors, *options
    results = operators.flex_attention(*inputs, *dropout)
    arguments = *inputs, *results, grad_output, grad_lse, *dropout
    torch.library.opcheck(operators.flex_attention_backward.default, arguments)
