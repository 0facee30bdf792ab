"""An index outside a captured tensor, or a zero divisor, is an error unless it is discarded."""

import dataclasses
import math
import random
from functools import partial

import pytest
import torch
from faults import results_despite_fault
from operator_rules import captured_after_warm_up, compiled_whole
from reference import Shape, assert_accurate, dense_bias, indices, random_inputs, run

import torchkeel
from torchkeel.attention import (
    BlockMask,
    create_block_mask,
    decode,
    flex_attention,
    mods,
    varlen_attn,
)

SHAPE = Shape(150, 256, batch=3, heads=4, key_heads=2, head_dim=64)


def outside(size, index):
    return rf"must be in \[-{size}, {size}\), got {index}\b"


def attend(device, *arguments, **options):
    inputs = random_inputs(SHAPE, device)[:3]
    return flex_attention(*inputs, *arguments, enable_gqa=True, return_lse=True, **options)


def assert_spoils(rows, results, wanted):
    """The CPU has no results. `rows` is true for each row of the output that has a fault."""
    for found, right in zip(results or (), wanted, strict=False):
        spoiled = rows.to(found.device).expand(found.shape[: rows.dim()])
        assert found[spoiled].isnan().all()
        assert torch.equal(found[~spoiled], right[~spoiled])


PROVEN = {
    "keys": (lambda t: lambda s, b, h, q, k: s + t[k], 128, 255),
    "one short": (lambda t: lambda s, b, h, q, k: s + t[q], 149, 149),
    "heads": (mods.alibi, 3, 3),
    "batch": (lambda t: lambda s, b, h, q, k: s * t[b], 2, 2),
    "negative": (lambda t: lambda s, b, h, q, k: s + t[q - k], 200, -255),
    "causal": (lambda t: lambda s, b, h, q, k: torch.where(k <= q, s + t[k], -math.inf), 99, 149),
}


@pytest.mark.parametrize("name", PROVEN)
def test_an_index_that_the_sizes_prove_wrong_raises_at_the_call(device, name):
    score_mod, size, index = PROVEN[name]
    with pytest.raises(IndexError, match=f"flex_attention: .*{outside(size, index)}$"):
        attend(device, score_mod(torch.ones(size, device=device)))


@pytest.mark.parametrize(("shape", "size"), [((2, 256), 2), ((3, 200), 200), ((255,), 255)])
def test_documents_made_for_another_batch_or_length_are_refused(device, shape, size):
    mask = mods.documents(torch.zeros(shape, dtype=torch.int32, device=device))
    with pytest.raises(IndexError, match=outside(size, r"\d+")):
        attend(device, mask_mod=mask)
    with pytest.raises(IndexError, match=f"create_block_mask: .*{outside(size, '[0-9]+')}"):
        create_block_mask(mask & mods.causal(), 3, None, 256, 256, device)


def test_a_divisor_that_a_position_makes_zero_raises_at_the_call(device):
    for quotient in lambda q, k: q // k, lambda q, k: 7 % (q - k), lambda q, k: q.fmod(k):
        with pytest.raises(ValueError, match="an integer divisor must not be zero"):
            attend(device, lambda s, b, h, q, k, quotient=quotient: s + quotient(q, k))


@pytest.mark.sanitizer
def test_values_that_are_discarded_are_no_fault(device):
    table = torch.randn(100, generator=torch.Generator().manual_seed(0)).to(device)
    inputs = random_inputs(SHAPE, device)

    def check(score_mod, mask_mod):
        def reading(load):
            return {
                "score_mod": lambda s, b, h, q, k: score_mod(load, s, q, k),
                "mask_mod": lambda b, h, q, k: mask_mod(load, q, k),
            }

        wanted = assert_accurate(inputs, **reading(lambda i: table[i.clamp(max=99)]))
        found = run(inputs, **reading(lambda i: table[i]))
        torchkeel.check()
        torch.testing.assert_close(found[:2], wanted[:2])

    check(lambda t, s, q, k: s + t(k), lambda t, q, k: k < 100)
    check(lambda t, s, q, k: torch.where(k < 100, s + t(k), s), lambda t, q, k: q >= 0)
    check(lambda t, s, q, k: s + t(k) + torch.where(k > 99, -math.inf, 0), lambda t, q, k: q >= 0)
    check(lambda t, s, q, k: s, lambda t, q, k: (k >= 100) | (t(k) > 0))
    check(lambda t, s, q, k: s, lambda t, q, k: (t(k) > 0) & (k < 100))

    attend(device, lambda s, b, h, q, k: torch.where(k == 0, s, s + q // k))
    blocks = create_block_mask(lambda b, h, q, k: k < 100, None, None, 150, 256, device)
    attend(device, lambda s, b, h, q, k: s + table[k], blocks)
    torchkeel.check()


@pytest.mark.sanitizer
@pytest.mark.parametrize("index", [50, -51, 2**31, 2**32 + 5, 2**63 - 1, -(2**63)])
def test_an_index_from_a_tensor_spoils_just_the_rows_that_use_it(device, index):
    table, ids = torch.randn(50, device=device), torch.arange(256, device=device).repeat(3, 1) % 50
    options = {"score_mod": lambda s, b, h, q, k: s + table[ids[b, k]], "mask_mod": mods.causal()}
    wanted = attend(device, **options)
    ids[2, 200] = index  # No query sees this key.
    torch.testing.assert_close(attend(device, **options), wanted, rtol=0, atol=0)
    ids[1, 70] = index
    results = results_despite_fault(
        device, outside(50, index), lambda: attend(device, **options), IndexError
    )
    rows = (torch.arange(3) == 1).view(3, 1, 1) & (torch.arange(150) >= 70)
    assert_spoils(rows, results, wanted)


def test_a_fault_at_any_one_pair_is_found(device):
    choose = random.Random(0).randrange
    table, ids = torch.randn(9, device=device), torch.ones(4, 150, 256, device=device).int()

    def score_mod(s, b, h, q, k):
        return s + table[ids[h, q, k]] + 5 // ids[h, q, k]

    wanted = attend(device, score_mod)
    for value, error, message in [(9, IndexError, outside(9, 9)), (0, ValueError, "divisor")] * 4:
        h, q, k = choose(4), choose(150), choose(256)
        ids[h, q, k] = value
        results = results_despite_fault(device, message, lambda: attend(device, score_mod), error)
        rows = torch.zeros(1, 4, 150, dtype=torch.bool)
        rows[0, h, q] = True
        assert_spoils(rows, results, wanted)
        ids[h, q, k] = 1


def random_formula(choose, kind, depth):
    """Of an int `I` or a bool `B`, with indices into `t` that may be outside it."""
    forms = {
        "I": ["t(I)", "t(I)", "(I + I)", "(I - 30)", "(I % 41)", "torch.where(B, I, I)", "(B * I)"],
        "B": ["(I < I)", "(I == I)", "(B & B)", "(B | B)", "(~B)", "torch.where(B, B, B)"],
    }
    leaves = {"I": ["q", "k", "(q - k)", "(k // 2)"], "B": ["(k < 40)", "(q > 39)", "(k <= q)"]}
    form = choose(forms[kind] if depth > 0 else leaves[kind])
    return "".join(random_formula(choose, c, depth - 1) if c in "IB" else c for c in form)


def test_a_result_never_depends_on_what_lies_outside_a_capture():
    choose, x = random.Random(0).choice, torch.zeros(1, 1, 70, 8)
    table, outcomes = torch.arange(40) * 7 % 45, set()
    for _ in range(200):
        score, mask = (
            eval(f"lambda t, q, k: {random_formula(choose, kind, choose([1, 2, 3]))}")
            for kind in "IB"
        )
        try:
            _, lse = flex_attention(
                *(x, x, x),
                lambda s, b, h, q, k, f=score: s + f(lambda i: table[i], q, k) / 16,
                mask_mod=lambda b, h, q, k, f=mask: f(lambda i: table[i], q, k),
                return_lse=True,
            )
        except IndexError:
            outcomes.add("raised")
            continue
        outcomes.add("returned")
        for beyond in -99, 3, 99:

            def load(i, beyond=beyond):
                return torch.where((i >= -40) & (i < 40), table[i % 40], beyond)

            pairs = indices((70, 70))
            scores = torch.where(mask(load, *pairs), score(load, *pairs) / 16, -math.inf)
            torch.testing.assert_close(lse[0, 0], scores.logsumexp(-1))
    assert outcomes == {"raised", "returned"}


def test_an_index_inside_a_sum_over_a_row_is_checked(device):
    table, ids = torch.randn(9, device=device), torch.zeros(256, 40, device=device).long()

    def call():
        return attend(device, lambda s, b, h, q, k: s + table[ids[k]].sum())

    call()
    ids[130, 17] = 11
    results_despite_fault(device, outside(9, 11), call, IndexError)


def by_score(table, index):
    return lambda s, b, h, q, k: s + table[index(s, q)]


def test_an_index_may_be_computed_from_the_score(device):
    table = torch.randn(41, device=device)
    wanted = attend(device, by_score(table, lambda s, q: s.long().clamp(-20, 20)))
    for index in (
        lambda s, q: s.long(),
        lambda s, q: s.clamp(-20, 20).long(),
    ):
        torch.testing.assert_close(attend(device, by_score(table, index)), wanted)
    # Neither a masked pair nor the other side of `where` counts, even if the score chooses.
    far = by_score(table, lambda s, q: s.long() + 100 * (q == 7))
    attend(device, far, mask_mod=lambda b, h, q, k: q != 7)
    attend(device, lambda s, b, h, q, k: torch.where(s > 50, table[s.long() + 100], s))
    torchkeel.check()


@pytest.mark.sanitizer
@pytest.mark.parametrize("call", ["dense", "packed", "decode"])
def test_a_wrong_index_from_the_score_spoils_its_row(device, call):
    shape = dataclasses.replace(SHAPE, queries=5) if call == "decode" else SHAPE
    query, key, value = random_inputs(shape, device)[:3]
    table, lengths = torch.randn(41, device=device), torch.full((3,), 256, device=device)
    large = query.clone()
    large[1, 2, 4] *= 100

    def results(query):
        score_mod = by_score(table, lambda s, q: s.long())
        if call == "dense":
            return flex_attention(query, key, value, score_mod, enable_gqa=True, return_lse=True)
        if call == "decode":
            return decode(query, key, value, lengths, score_mod, return_lse=True)
        tokens = [x.transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
        starts = [torch.arange(4, device=device) * length for length in (150, 256)]
        output = varlen_attn(*tokens, *starts, score_mod=score_mod, enable_gqa=True)
        return (output.unflatten(0, (3, 150)).transpose(1, 2),)

    wanted, message = results(query), f"from the score .* query {154 if call == 'packed' else 4}\\b"
    found = results_despite_fault(device, message, lambda: results(large), IndexError)
    assert_spoils((large != query).any(-1), found, wanted)


def test_a_zero_divisor_from_the_score_is_a_fault(device):
    attend(device, lambda s, b, h, q, k: s + k // (s.long() + 100))
    zero = partial(attend, device, lambda s, b, h, q, k: s + k // s.long())
    results_despite_fault(device, "a divisor must not be zero", zero, IndexError)


@pytest.mark.sanitizer
def test_a_block_mask_reports_the_index_of_its_function(device):
    table, ids = torch.ones(5, device=device).bool(), torch.zeros(300, device=device).long()
    ids[290] = 5

    def create():
        return create_block_mask(lambda b, h, q, k: table[ids[k]], None, None, 40, 300, device)

    results_despite_fault(device, f"create_block_mask: .*{outside(5, 5)}", create, IndexError)


@pytest.mark.sanitizer
def test_only_a_packed_sequence_that_is_longer_than_a_bias_has_a_fault(device):
    query, key, value = (x[0].transpose(0, 1) for x in random_inputs(Shape(400, 400), device)[:3])
    bias = torch.randn(3, 2, 200, 200, device=device)

    def call(boundaries, length):
        cu_seq = torch.tensor(boundaries, device=device)
        score_mod = dense_bias(bias[..., :length, :length])
        return [varlen_attn(query, key, value, cu_seq, window_size=(-1, 0), score_mod=score_mod)]

    wanted = call([0, 130, 290, 390], 200)
    torch.testing.assert_close(call([0, 130, 290, 390], 160), wanted, rtol=0, atol=0)
    results = results_despite_fault(
        device, "varlen_attn: .*-140, 140", lambda: call([0, 130, 290, 390], 140), IndexError
    )
    assert_spoils((torch.arange(400) >= 270) & (torch.arange(400) < 290), results, wanted)


@pytest.mark.sanitizer
@pytest.mark.parametrize("queries", [1, 3, 70])
def test_decoding_checks_the_positions_that_sequences_have(device, queries):
    query, key, value = random_inputs(Shape(queries, 512, batch=3), device)[:3]
    lengths, table = torch.tensor([300, 2, 301], device=device), torch.randn(512, device=device)

    def call(size):
        def score_mod(s, b, h, q, k):
            return s + table[:size][q] * table[:size][k]

        return decode(query, key, value, lengths, score_mod, return_lse=True)

    wanted = call(512)
    torch.testing.assert_close(call(301), wanted, rtol=0, atol=0)
    results = results_despite_fault(device, outside(300, 300), lambda: call(300), IndexError)
    rows = torch.zeros(3, 1, queries, dtype=torch.bool)
    rows[2, 0, -1] = True
    assert_spoils(rows, results, wanted)


def test_a_key_of_an_evicted_page_has_no_fault(device):
    query = random_inputs(Shape(1, 1, batch=1), device).query
    key, value = random_inputs(Shape(1, 64, batch=3), device)[1:3]
    table, ids = torch.randn(4, device=device), torch.zeros(192, device=device).long()
    ids[70] = 4

    def call(pages):
        lengths, pages = torch.tensor([192], device=device), torch.tensor([pages], device=device)
        return decode(
            query, key, value, lengths, lambda s, b, h, q, k: s + table[ids[k]], page_table=pages
        )

    assert call([2, -1, 0]).isfinite().all()
    torchkeel.check()
    results_despite_fault(device, outside(4, 4), lambda: call([2, 1, 0]), IndexError)


@pytest.mark.gpu
def test_a_replayed_graph_records_the_fault_of_its_new_values():
    inputs = random_inputs(SHAPE, "cuda")[:3]
    table, offset = torch.randn(300, device="cuda"), torch.tensor(44, device="cuda")
    graph, output = captured_after_warm_up(
        lambda: flex_attention(
            *inputs, lambda s, b, h, q, k: s + table[k + offset], enable_gqa=True
        )
    )
    graph.replay()
    torchkeel.check()
    assert output.isfinite().all()
    offset += 1
    results_despite_fault("cuda", outside(300, 300), graph.replay, IndexError)
    assert output.isnan().all()


UNLOADED = {
    "alibi": ({"score_mod": mods.alibi(3)}, 3),
    "neighbourhood": ({"mask_mod": mods.neighbourhood((15, 10), (3, 3))}, 150),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", UNLOADED)
def test_an_index_that_reaches_no_tensor_is_checked_too(device, name, is_compiled):
    options, size = UNLOADED[name]
    call = compiled_whole(flex_attention, "eager") if is_compiled else flex_attention
    with pytest.raises(IndexError, match=outside(size, r"\d+")):
        call(*random_inputs(SHAPE, device)[:3], enable_gqa=True, **options)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_wrong_values_that_make_a_mask_are_faults(device, is_compiled):
    def assert_fault(error, message, function, *values):
        call = compiled_whole(function) if is_compiled else function
        tensors = [torch.tensor(value, device=device) for value in values]
        # The function calls several operators, so on a GPU a later one may raise before `check`.
        with pytest.raises(error, match=message):
            torchkeel.check(call(*tensors).device)
        torchkeel.check(device)

    def listed(counts, columns):
        return BlockMask.from_kv_blocks(counts, columns).to_dense()

    mask = create_block_mask(mods.causal(), 2, None, 256, 256, device)
    assert_fault(IndexError, outside(2, 7), lambda index: mask[index].to_dense(), [7])
    assert_fault(ValueError, "a step of -2", lambda x: mods.document_ids(x, 6), [0, 4, 2])
    assert_fault(ValueError, r"count of blocks .* got 3", listed, [3], [[0, 1]])
    assert_fault(ValueError, r"listed block .* got 5", listed, [2], [[0, 5]])
