"""Fused experts, against transformers' own loop over the same weights."""

import copy

import pytest
import torch
from copies import through_pickle
from operands import SAME_VALUE_LAYOUTS
from operator_rules import captured_after_warm_up, on_a_busy_side_stream
from tiny_models import assert_rounds_to, keep_top_two, pretrained_model, snapshot, token_batches
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchkeel
from torchkeel.sparse import SparseExperts, recover_, sparsify_

pytest.importorskip("transformers")

KINDS = ["mixtral", "gpt_oss"]  # The second is transposed, and has biases and a gate of its own.
PROJECTIONS = "gate_up_proj", "down_proj"
# Both inputs are rounded to e4m3, whose error is 2.7% of a normal value's, and a gate doubles the
# first of them.
ROUNDING = 0.027 * (1 + 2**2) ** 0.5


def dense_experts(kind, device, dtype=torch.float32, **sizes):
    model = pretrained_model(kind, num_hidden_layers=1, experts_implementation="eager", **sizes)
    experts = model.model.layers[0].mlp.experts
    for weight in experts.parameters():
        nn.init.normal_(weight, std=model.config.hidden_size**-0.5)
    return experts.to(device, dtype)


def routed(experts, tokens, top_k=2):
    """The arguments of a call."""
    weight = next(iter(experts.state_dict().values()))
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(tokens, experts.config.hidden_size, generator=generator)
    weights, choices = torch.rand(tokens, experts.num_experts, generator=generator).topk(top_k)
    return [x.to(weight.device) for x in (hidden, choices, weights)]


def rows_of(experts, name):
    weights = getattr(experts, name).detach()
    return (weights.mT if experts.is_transposed else weights).flatten(0, 1)


def with_weights_of(sparse, dense):
    twin = copy.deepcopy(dense)
    for name in PROJECTIONS:
        if isinstance(layer := getattr(sparse, name), nn.Module):
            weights = layer.dequantize().unflatten(0, (dense.num_experts, -1))
            getattr(twin, name).data = weights.mT if dense.is_transposed else weights
    return twin


def distance(ours, theirs):
    return float((ours.detach() - theirs.detach()).norm() / theirs.detach().norm())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("only", ["", "down_proj"])
def test_outputs_and_gradients_are_those_of_the_pruned_dense_experts(device, kind, only):
    dense = dense_experts(kind, device)
    sparse = sparsify_(copy.deepcopy(dense), "magnitude", filter_fn=lambda _, name: only in name)
    assert type(sparse) is SparseExperts
    rows = rows_of(dense, "down_proj")
    assert_rounds_to(sparse.down_proj, keep_top_two(rows, rows.abs()))

    results = []
    for experts in sparse, with_weights_of(sparse, dense):
        hidden, choices, weights = routed(dense, 50)
        leaves = [hidden.requires_grad_(), weights.requires_grad_()]
        leaves += [x for name, x in experts.named_parameters() if name.endswith("bias")]
        output = experts(hidden, choices, weights)
        results.append([output, *torch.autograd.grad(output, leaves, hidden.detach().cos())])
    for ours, theirs in zip(*results, strict=True):
        assert distance(ours, theirs) < ROUNDING
    with torch.no_grad():
        assert distance(sparse(*routed(dense, 50)), results[1][0]) < ROUNDING
        assert sparse(*routed(dense, 0)).shape == (0, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_fused_call_equals_the_general_one_and_can_be_captured(dtype):
    sizes = {"hidden_size": 1160, "moe_intermediate_size": 264, "num_experts": 40}
    sparse = sparsify_(dense_experts("qwen3_moe", "cuda", dtype, **sizes), "magnitude")
    for tokens in 1, 37, 3000:
        hidden, choices, weights = routed(sparse, tokens, top_k=5)
        hidden = hidden.to(dtype)
        general = sparse(hidden.clone().requires_grad_(), choices, weights)
        graph, fused = captured_after_warm_up(lambda x=(hidden, choices, weights): sparse(*x))
        graph.replay()
        # The two exponentials differ in their last bits, which changes a few roundings.
        assert distance(fused, general) < ROUNDING / 20
    choices.copy_(choices.flip(0) // 2)
    graph.replay()
    assert torch.equal(fused, sparse(hidden, choices, weights))


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("choice", [-1, 4, 2**32])
def test_a_choice_that_is_no_expert_is_a_fault(device, choice, needs_grad):
    sparse = sparsify_(dense_experts("mixtral", device), "magnitude")
    hidden, choices, weights = routed(sparse, 9)
    expected = sparse(hidden.requires_grad_(needs_grad), choices, weights).detach()
    choices[5, 1], expected[5] = choice, torch.nan

    def run():
        output = sparse(hidden, choices, weights)
        torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)
        torchkeel.check()

    with pytest.raises(ValueError, match=rf"top_k_index must be in \[0, 4\), got {choice}"):
        run()
    with pytest.raises(ValueError, match=r"got shapes \[9, 32\], \[8, 2\] and \[9, 2\]"):
        sparse(hidden, choices[1:], weights)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_any_strides_are_taken_and_nan_stays_in_its_token(device, needs_grad):
    sparse = sparsify_(dense_experts("mixtral", device), "magnitude")
    hidden, *routing = routed(sparse, 9)
    expected = sparse(hidden.requires_grad_(needs_grad), *routing).detach()
    hidden.data[3, 7], expected[3] = torch.nan, torch.nan
    for arrange in SAME_VALUE_LAYOUTS.values():
        arguments = [arrange(x.detach()) for x in (hidden, *routing)]
        output = sparse(arguments[0].requires_grad_(needs_grad), *arguments[1:])
        torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)


def test_experts_run_in_each_of_torchs_modes(device):
    sparse = sparsify_(dense_experts("mixtral", device), "magnitude")
    hidden, *routing = routed(sparse, 9)
    expected = sparse(hidden, *routing)
    with torch.inference_mode():
        assert torch.equal(sparse(hidden, *routing), expected)
    with torch.autocast(device, torch.bfloat16):
        assert distance(sparse(hidden, *routing), expected) < ROUNDING
    hidden.requires_grad_()
    outputs = sparse(hidden, *routing), checkpoint(sparse, hidden, *routing, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), hidden) for x in outputs))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_experts_are_queued_on_the_current_stream_without_waiting(kind):
    sparse = sparsify_(dense_experts(kind, "cuda"), "magnitude").requires_grad_(False)
    arguments = routed(sparse, 50)
    stale = [torch.zeros_like(x) for x in arguments]
    output = on_a_busy_side_stream(lambda each: sparse(*each), stale, arguments)
    assert torch.equal(output, sparse(*arguments))


def test_experts_compile_whole_and_survive_copies(device):
    sparse = sparsify_(dense_experts("gpt_oss", device), "magnitude")
    hidden, *routing = routed(sparse, 20)
    output = sparse(hidden.requires_grad_(), *routing)
    expected = output, *torch.autograd.grad(output.sum(), hidden)
    for other in through_pickle(sparse), torch.compile(sparse, fullgraph=True, backend="aot_eager"):
        output = other(hidden, *routing)
        torch.testing.assert_close((output, *torch.autograd.grad(output.sum(), hidden)), expected)


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_each_expert_is_calibrated_on_its_own_tokens(device, method):
    """Expert 0 sees only even features, expert 1 only odd ones, and the others nothing."""
    dense = dense_experts("mixtral", device)
    hidden, choices, weights = routed(dense, 256, top_k=1)
    choices = choices % 2
    hidden *= torch.arange(32, device=device) % 2 == choices
    dense.gate_up_proj.data.sign_()
    sparse = sparsify_(copy.deepcopy(dense), method, [(hidden, choices, weights)])
    kept = sparse.gate_up_proj.dequantize().view(4, -1, 16, 2) != 0
    assert kept[0, ..., 0].all()
    assert kept[1, ..., 1].all()
    assert kept[2:].float().mean() == 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_calibration_and_recovery_each_bring_a_model_closer(device, kind):
    dense = pretrained_model(kind, initializer_range=0.1).to(device)
    batches = token_batches(device, 4)

    def error(model):
        return sum(distance(model(x).logits, dense(x).logits) for x in batches)

    only_experts = {"filter_fn": lambda _, name: "experts" in name}
    by_magnitude = sparsify_(copy.deepcopy(dense), "magnitude", **only_experts)
    model = sparsify_(copy.deepcopy(dense), calibration=batches, **only_experts)
    assert (calibrated := error(model)) < error(by_magnitude)
    before = snapshot(model.model.layers[0].mlp.experts)["down_proj.values"]
    assert error(recover_(model, dense, batches, steps=8, distill_steps=2)) < calibrated
    assert snapshot(model.model.layers[0].mlp.experts)["down_proj.values"] != before


def test_experts_that_stay_dense_are_reported_with_their_share_and_reason():
    model = pretrained_model("mixtral")
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if weight.ndim > 1}
    share = sum(size for name, size in sizes.items() if "experts" in name) / sum(sizes.values())
    with pytest.warns(UserWarning, match=f"{share:.1%} in .* and 3 more: fused experts cannot be"):
        sparsify_(model, "magnitude", trainable=True)
    with pytest.warns(UserWarning, match="gate_up_proj' and 1 more: each expert's out_features"):
        sparsify_(pretrained_model("mixtral", intermediate_size=50), "magnitude")
