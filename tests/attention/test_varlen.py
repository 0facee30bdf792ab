"""Packed sequences give what each sequence would give alone."""

import random
import sys

import pytest
import torch
from autograd_reference import assert_matches
from dropout_reference import next_mask
from nests import assert_same
from operator_rules import assert_repeats_exactly
from packed_reference import CAUSAL, Packed, cumulative
from torch_settings import deterministic, threads

from torchkeel.attention import AuxRequest, flex_attention, varlen_attn
from torchkeel.testing.attention.workloads import alibi

QUERIES = [70, 1, 0, 200, 33, 5, 128]
KEYS = [90, 130, 4, 150, 33, 0, 257]
WINDOWS = [(-1, -1), (-1, 0), (20, 0), (0, 7), (3, -1), (0, 0), (130, 70)]


def noise(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_window_aligns_the_last_query_with_the_last_key(device, dtype):
    packed = Packed(device, QUERIES, KEYS, dtype=dtype, heads=(2, 1))
    for window in WINDOWS:
        packed.assert_accurate(window_size=window)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_unused_slots_and_rows_after_the_last_boundary_get_zeros(device, dtype):
    slots = [90, 300, 9, 151, 40, 3, 260]
    packed = Packed(device, QUERIES, KEYS, slots=slots, spare=141, dtype=dtype)
    for window in (-1, -1), (20, 0):
        packed.assert_accurate(window_size=window)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("queries", "keys"), [([], []), ([0, 0], [0, 0]), ([0, 0], [5, 9]), ([5, 9], [0, 0])]
)
def test_sequences_without_pairs_get_zeros(device, queries, keys):
    for spare in 0, 70:
        results = Packed(device, queries, keys, spare=spare).run()
        assert results.lse.isneginf().all()
        assert not any(tensor.any() for tensor in (results.output, *results[2:]))


@pytest.mark.sanitizer
def test_without_sequences_nothing_reads_their_empty_captures(device):
    packed, bias = Packed(device, [], spare=200), torch.zeros(0, 16, device=device).requires_grad_()
    options = {"score_mod": lambda score, b, h, q, k: score + bias[b, k]}
    output, _, *gradients = packed.differentiate(packed.tensors(), [bias], **options)
    assert not any(tensor.any() for tensor in (output, *gradients))


def test_thousands_of_tiny_sequences_are_accurate(device):
    dice = random.Random(0)
    queries, keys = ([dice.randrange(6) for _ in range(3000)] for _ in range(2))
    Packed(device, queries, keys, heads=(2, 1)).assert_accurate(window_size=CAUSAL)


def test_long_sequences_beside_short_ones_are_accurate(device):
    packed = Packed(device, [3, 700], heads=(2, 1), dims=(128, 128))
    packed.assert_accurate(window_size=CAUSAL)


def test_a_call_with_few_queries_in_all_keeps_its_sequences_apart(device):
    Packed(device, [1, 2, 1], [300, 140, 7]).assert_accurate(window_size=CAUSAL)


def test_modifications_see_the_sequence_and_positions_within_it(device):
    def score_mod(score, b, h, q, k):
        return score * (1 + b / 8) + (k % 5) * (q % 3 + h) / 8

    def mask_mod(b, h, q, k):
        return k <= q + b

    packed = Packed(device, QUERIES, KEYS)
    for window in (-1, -1), (40, 9):
        packed.assert_accurate(score_mod=score_mod, mask_mod=mask_mod, window_size=window)


def test_a_mask_that_repeats_counts_from_each_sequences_start(device):
    packed = Packed(device, [301, 7, 270])
    packed.assert_accurate(mask_mod=lambda b, h, q, k: (q - k) % 4 == 0)


@pytest.mark.sanitizer
def test_modifications_read_each_sequences_captures_along_every_axis(device):
    count, queries, keys = len(QUERIES), max(QUERIES), max(KEYS)
    gains = torch.linspace(0.5, 1.5, count, device=device)
    by_query, by_key = noise(device, count, 4, queries), noise(device, count, keys)
    by_distance, by_pair = noise(device, count, 2 * keys), noise(device, count, queries, keys)
    sizes = torch.arange(count, device=device)[:, None] * 9 + 40
    documents = torch.arange(keys, device=device) // sizes
    is_near = by_distance > -1

    def score_mod(score, b, h, q, k):
        biases = by_key[b, k] + by_distance[b, q - k + keys] + by_pair[b, q, k]
        return score * gains[b] + by_query[b, h, q] + biases

    def mask_mod(b, h, q, k):
        return (documents[b, q] == documents[b, k]) & is_near[b, q - k + keys]

    Packed(device, QUERIES, KEYS, spare=3).assert_accurate(score_mod=score_mod, mask_mod=mask_mod)


def test_a_function_of_the_distance_is_accurate_with_unequal_lengths(device):
    def score_mod(score, b, h, q, k):
        return score + torch.sin((q - k) / (h + 2))

    Packed(device, QUERIES, KEYS).assert_accurate(score_mod=score_mod, window_size=CAUSAL)


def learned(by_sequence, by_query, by_key, by_distance):
    def score_mod(score, b, h, q, k):
        return score * (by_sequence[b, h] + by_query[b, q]) + by_key[b, k] + by_distance[h, q - k]

    return score_mod


def learned_parameters(device):
    count = len(QUERIES)
    shapes = (count, 4), (count, max(QUERIES)), (count, max(KEYS)), (4, 2 * max(KEYS))
    return [(noise(device, *shape) / 2).requires_grad_() for shape in shapes]


@pytest.mark.sanitizer
@pytest.mark.parametrize(("dropout_p", "width"), [(0.0, 64), (0.3, 64), (0.3, 320)])
def test_learned_biases_and_dropout_follow_the_positions_within_a_sequence(
    device, dropout_p, width
):
    packed = Packed(device, QUERIES, KEYS, spare=5, dims=(width, width))
    parameters = learned_parameters(device)
    options = {"score_mod": learned(*parameters), "window_size": (90, 20), "dropout_p": dropout_p}
    torch.manual_seed(5)
    results = packed.differentiate(packed.tensors(), parameters, **options)
    torch.manual_seed(5)
    kept = next_mask((len(QUERIES), 4, max(QUERIES), max(KEYS)), dropout_p, device)
    found, mask = [*packed.unpack(*results[:5]), *results[5:]], packed.mask(window_size=(90, 20))
    assert_matches(found, packed.inputs, learned, parameters, mask, kept.float() / (1 - dropout_p))


@pytest.mark.parametrize("learns", [False, True])
def test_the_deterministic_mode_is_accurate_and_repeats_exactly(device, learns):
    packed = Packed(device, QUERIES, KEYS, spare=5)
    tensors, parameters = packed.tensors(), learned_parameters(device) if learns else ()
    options = {"score_mod": learned(*parameters) if learns else None, "window_size": CAUSAL}

    def run():
        return dict(enumerate(packed.differentiate(tensors, parameters, **options)))

    with deterministic():
        first = run()
        assert_repeats_exactly(first, run, 2 if device == "cpu" else 50)
    found = [*first.values()]
    found[:5] = packed.unpack(*found[:5])
    mask = packed.mask(window_size=CAUSAL)
    assert_matches(found, packed.inputs, learned if learns else None, parameters, mask)


def test_on_the_cpu_a_sequence_has_the_bits_of_a_call_of_its_own_on_any_threads():
    packed = Packed("cpu", [9, 500, 70, 330, 1])
    with threads(1):
        wanted = packed.run(score_mod=alibi)
    with threads(3):
        assert_same(packed.run(score_mod=alibi), wanted)
    alone = flex_attention(*[x[3:4, :, :330] for x in packed.inputs[:3]], alibi, enable_gqa=True)
    assert torch.equal(wanted.output[3:4, :, :330], alone)


X, STARTS = torch.zeros(9, 2, 8), torch.tensor([0, 4, 9])
WRONG_CALLS = [
    ({"query": X[None]}, ValueError, r"query must be \[tokens, heads, dimension\], got shape \(1,"),
    ({"query": X.double()}, ValueError, "query must be float32, .*got torch.float64"),
    ({"key": X[:, :1]}, ValueError, r"\(2\) must equal key heads \(1\), unless enable_gqa"),
    ({"key": X[..., :4]}, ValueError, "same head dimension, got 8 and 4"),
    ({"value": X[:5]}, ValueError, "same length, got 9 and 5"),
    ({"value": X.to("meta")}, ValueError, "value must be on the query's device, cpu, got meta"),
    ({"cu_seq_q": [0, 4, 9]}, TypeError, "cu_seq_q must be a tensor, got list"),
    ({"cu_seq_q": None}, TypeError, "cu_seq_q must be a tensor, got NoneType"),
    ({"cu_seq_q": STARTS.float()}, ValueError, "must have dtype int32 or int64, got float32"),
    ({"cu_seq_q": STARTS[:0]}, ValueError, "must start with a 0, got an empty tensor"),
    ({"cu_seq_q": STARTS[None]}, ValueError, r"shape \[sequences \+ 1\], got \[1, 3\]"),
    ({"cu_seq_q": STARTS.to("meta")}, ValueError, "device, cpu, got meta"),
    ({"cu_seq_k": STARTS[:2]}, ValueError, r"cu_seq_k must have shape \[3\], got \[2\]"),
    ({"seqused_k": STARTS}, ValueError, r"seqused_k must have shape \[2\], got \[3\]"),
    ({"window_size": (-2, 0)}, ValueError, r"at least -1, got \(-2, 0\)"),
    ({"window_size": (None, 0)}, ValueError, r"two ints of at least -1, got \(None, 0\)"),
    ({"window_size": (1.5, 0)}, ValueError, r"two ints of at least -1, got \(1\.5, 0\)"),
    ({"mask_mod": X}, TypeError, "mask_mod must be a function, got Tensor"),
    ({"dropout_p": 2}, ValueError, r"dropout_p must be in \[0, 1\], got 2"),
    ({"return_aux": True}, TypeError, "must be an AuxRequest, got True"),
    ({"return_aux": AuxRequest(max_scores=True)}, ValueError, "only for the LSE"),
]


@pytest.mark.parametrize(("changes", "error", "message"), WRONG_CALLS)
def test_a_wrong_call_is_named(changes, error, message):
    with pytest.raises(error, match=f"^varlen_attn: .*{message}"):
        varlen_attn(**{"query": X, "key": X, "value": X, "cu_seq_q": STARTS, **changes})


@pytest.mark.parametrize("side", [2**31 - 1, 2**31, sys.maxsize, 2**70])
def test_a_window_wider_than_any_sequence_is_no_window(device, side):
    packed = Packed(device, [4, 70], [90, 5])
    assert torch.equal(packed.run(window_size=(side, side)).output, packed.run().output)


def test_a_window_may_be_numpys_ints():
    sides = tuple(pytest.importorskip("numpy").array([1, 0]))
    x, starts = torch.randn(9, 2, 8), cumulative([4, 5], "cpu")
    found, wanted = (varlen_attn(x, x, x, starts, window_size=size) for size in (sides, (1, 0)))
    assert torch.equal(found, wanted)
