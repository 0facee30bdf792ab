"""Packed sequences give what each sequence would give alone."""

import itertools
import math
import sys

import pytest
import torch
from layouts import every_other_element
from operator_rules import captured, compiled_once, side_stream, torch_must_not_synchronise
from reference import Shape, assert_matches, random_inputs
from torch.utils.checkpoint import checkpoint

from torchkeel.attention import AuxRequest, explain, varlen_attn
from torchkeel.bench.attention.oracle import Inputs, Oracle, Results
from torchkeel.bench.attention.workloads import causal

QUERIES = [70, 1, 0, 200, 33, 5]
KEYS = [90, 130, 4, 150, 33, 0]


def cumulative(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


def packed_inputs(queries, keys, device):
    shape = Shape(queries, keys, batch=1, heads=4, key_heads=2, head_dim=64)
    return random_inputs(shape, device, grad_lse=True)


def run(inputs, *arguments, attend=varlen_attn, **options):
    """Takes and returns [1, heads, tokens, ...], as the oracle does."""
    *tensors, grad_output = [x[0].transpose(0, 1).contiguous() for x in inputs[:4]]
    leaves = [tensor.requires_grad_() for tensor in tensors]
    output, lse = attend(
        *leaves, *arguments, enable_gqa=True, return_aux=AuxRequest(lse=True), **options
    )
    assert output.is_contiguous()
    gradients = torch.autograd.grad((output, lse), leaves, (grad_output, inputs.grad_lse[0]))
    output, *gradients = [x.transpose(0, 1)[None] for x in (output.detach(), *gradients)]
    return Results(output, lse.detach()[None], *gradients)


def assert_each_sequence_matches(results, inputs, queries, keys, score_mod=None, mask_mod=None):
    def spans(lengths):
        return [slice(*ends) for ends in itertools.pairwise(cumulative(lengths, "cpu").tolist())]

    for b, (q, k) in enumerate(zip(spans(queries), spans(keys), strict=True)):
        found = Results(*[x[:, :, at] for x, at in zip(results, (q, q, q, k, k), strict=True)])
        if queries[b] == 0 or keys[b] == 0:
            assert found.lse.isneginf().all()
            assert not any(tensor.any() for tensor in (found.output, *found[2:]))
            continue
        alone = Inputs(*[x[:, :, at] for x, at in zip(inputs, (q, k, k, q, q), strict=True)])
        assert_matches(Oracle(alone, score_mod, mask_mod, origin=(b, 0)), found, f"sequence {b}")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("keys", [QUERIES, KEYS], ids=["self", "cross"])
def test_modifications_see_the_sequence_and_positions_within_it(device, keys, dtype):
    gains = torch.linspace(0.5, 1.5, len(QUERIES), device=device)

    def score_mod(score, b, h, q, k):
        return score * gains[b] + (k % 5) * (q % 3 + h) / 8

    def mask_mod(b, h, q, k):
        return k <= q + b

    inputs = packed_inputs(sum(QUERIES), sum(keys), device)
    starts = cumulative(QUERIES, device, dtype)
    key_starts = None if keys is QUERIES else cumulative(keys, device, dtype)
    results = run(inputs, starts, key_starts, 200, 200, score_mod=score_mod, mask_mod=mask_mod)
    assert_each_sequence_matches(results, inputs, QUERIES, keys, score_mod, mask_mod)


@pytest.mark.parametrize(("left", "right"), [(-1, -1), (-1, 0), (20, 0), (0, 7), (3, -1)])
def test_a_window_aligns_the_last_query_with_the_last_key_in_use(device, left, right):
    used = torch.tensor([90, 100, 2, 149, 40, 0], device=device)
    counts = used.minimum(torch.tensor(KEYS, device=device))
    shifts = counts - torch.tensor(QUERIES, device=device)

    def window(b, h, q, k):
        ahead = k - q - shifts[b]
        return (k < counts[b]) & ((-left <= ahead) | (left < 0)) & ((ahead <= right) | (right < 0))

    inputs = packed_inputs(sum(QUERIES), sum(KEYS), device)
    starts = cumulative(QUERIES, device), cumulative(KEYS, device)
    results = run(inputs, *starts, window_size=(left, right), seqused_k=used)
    assert_each_sequence_matches(results, inputs, QUERIES, KEYS, mask_mod=window)


@pytest.mark.parametrize("lengths", [[], [100, 60]], ids=str)
def test_tokens_after_the_last_sequence_get_zeros(device, lengths):
    inputs, rest = packed_inputs(300, 300, device), 300 - sum(lengths)
    results = run(inputs, cumulative(lengths, device))
    assert_each_sequence_matches(results, inputs, [*lengths, rest, 0], [*lengths, 0, rest])


def test_tiles_of_other_sequences_are_skipped(device):
    inputs = packed_inputs(640, 640, device)
    for tensor in inputs[:4]:
        tensor[:, :, 256:] = math.nan
    results = run(inputs, cumulative([100, 156, 384], device))
    assert_each_sequence_matches(results, inputs, [100, 156], [100, 156])


def test_the_compiler_still_sees_a_distance(monkeypatch):
    programs = []

    def explaining(query, *arguments, **options):
        programs.append(explain(query, *arguments, **options).program)
        return query

    monkeypatch.setattr("torchkeel.attention._varlen.flex_attention", explaining)
    x, starts = torch.zeros(9, 2, 8), cumulative([4, 5], "cpu", torch.int64)
    varlen_attn(x, x, x, starts, starts, score_mod=lambda s, b, h, q, k: s + (q - k))
    assert "score = s + float(q - k)\n" in programs[0]


def test_one_compiled_graph_serves_every_packing(device):
    compiled = compiled_once(varlen_attn, "aot_eager")
    for lengths in QUERIES, [9, 140, 30, 1]:
        inputs = packed_inputs(sum(lengths), sum(lengths), device)
        results = run(inputs, cumulative(lengths, device), attend=compiled, mask_mod=causal)
        assert_each_sequence_matches(results, inputs, lengths, lengths, mask_mod=causal)


def test_inference_mode_autocast_checkpoints_and_strides_change_nothing(device):
    inputs = random_inputs(Shape(160, 160, batch=1, head_dim=64), device, torch.bfloat16)
    strided = [tensor[0].transpose(0, 1) for tensor in inputs[:3]]
    starts = cumulative([100, 60], device)
    wanted, _ = varlen_attn(*[x.contiguous() for x in strided], starts, return_aux=AuxRequest(True))
    assert torch.equal(varlen_attn(*strided, every_other_element(starts)), wanted)
    with torch.inference_mode():
        assert torch.equal(varlen_attn(*strided, starts), wanted)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(varlen_attn(*[x.float() for x in strided], starts), wanted)
    value = strided[2].requires_grad_()
    outputs = (
        checkpoint(varlen_attn, *strided, starts, use_reentrant=False),
        varlen_attn(*strided, starts),
    )
    assert torch.equal(*[torch.autograd.grad(output, value, wanted)[0] for output in outputs])


def test_dropout_and_learned_biases_reach_packed_sequences():
    x, starts, table = torch.randn(9, 2, 8), cumulative([4, 5], "cpu"), torch.randn(6)
    assert not varlen_attn(x, x, x, starts, dropout_p=1).any()
    table.requires_grad_()
    varlen_attn(x, x, x, starts, score_mod=lambda s, b, h, q, k: s + table[k]).sum().backward()
    alone = [part.transpose(0, 1) for part in x.split([4, 5])]
    attend = torch.nn.functional.scaled_dot_product_attention
    loss = sum(attend(part, part, part, table[None, : part.size(1)]).sum() for part in alone)
    torch.testing.assert_close(table.grad, torch.autograd.grad(loss, table)[0])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_cuda_graph_replays_with_new_lengths_and_nothing_synchronises():
    inputs, starts = packed_inputs(300, 300, "cuda"), cumulative([100, 60, 140], "cuda")
    with side_stream() as stream, torch_must_not_synchronise():
        run(inputs, starts)
    graph, results = captured(lambda: run(inputs, starts), stream)
    lengths = [7, 290, 3]
    starts.copy_(cumulative(lengths, "cuda"))
    graph.replay()
    assert_each_sequence_matches(results, inputs, lengths, lengths)


X, STARTS = torch.zeros(9, 2, 8), torch.tensor([0, 4, 9])
WRONG_CALLS = [
    ({"query": X[None]}, ValueError, r"query must be \[tokens, heads, dimension\], got shape \(1,"),
    ({"cu_seq_q": [0, 4, 9]}, TypeError, "cu_seq_q must be a tensor, got list"),
    ({"cu_seq_q": STARTS.float()}, ValueError, "must be int32 or int64, got torch.float32"),
    ({"cu_seq_q": STARTS[:0]}, ValueError, "must start with a 0, got an empty tensor"),
    ({"cu_seq_q": STARTS.to("meta")}, ValueError, "device, cpu, got meta"),
    ({"cu_seq_k": STARTS[:2]}, ValueError, r"cu_seq_k must have shape \[3\], got \[2\]"),
    ({"seqused_k": STARTS}, ValueError, r"seqused_k must have shape \[2\], got \[3\]"),
    ({"window_size": (-2, 0)}, ValueError, r"at least -1, got \(-2, 0\)"),
    ({"window_size": (None, 0)}, ValueError, r"two ints of at least -1, got \(None, 0\)"),
    ({"window_size": (1.5, 0)}, ValueError, r"two ints of at least -1, got \(1\.5, 0\)"),
    ({"mask_mod": X}, TypeError, "mask_mod must be a function, got Tensor"),
    ({"return_aux": True}, TypeError, "must be an AuxRequest, got True"),
    ({"return_aux": AuxRequest(max_scores=True)}, ValueError, "only for the LSE"),
]


@pytest.mark.parametrize(("changes", "error", "message"), WRONG_CALLS)
def test_a_wrong_call_is_named(changes, error, message):
    with pytest.raises(error, match=f"^varlen_attn: .*{message}"):
        varlen_attn(**{"query": X, "key": X, "value": X, "cu_seq_q": STARTS, **changes})


def test_a_window_of_the_largest_int_is_no_window():
    x, starts = torch.randn(9, 2, 8), cumulative([4, 5], "cpu")
    widest = varlen_attn(x, x, x, starts, window_size=(sys.maxsize, sys.maxsize))
    assert torch.equal(widest, varlen_attn(x, x, x, starts))
