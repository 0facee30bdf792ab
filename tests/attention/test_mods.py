"""The ready-made masks and modifications follow their definitions, and skip what they can."""

import copy
import math

import pytest
import torch
from copies import through_pickle
from reference import Shape, assert_accurate, random_inputs
from torch.nn.attention import flex_attention as torch_flex

from torchkeel.attention import create_block_mask, create_mask, explain, flex_attention, mods

LENGTH = 24
OFFSETS = torch.tensor([0, 5, 5, 6, 20])
DOCUMENT = [0] * 5 + [2] + [3] * 14 + [4] * 4
START = [0] * 5 + [5] + [6] * 14 + [20] * 4
PER_SEQUENCE = [3, 10]


def on(device, values):
    return torch.as_tensor(values, device=device)


def window_of(centre, size, extent):
    first = min(max(centre - size // 2, 0), extent - size)
    return range(first, first + size)


# For each: how to make it on a device, and its definition on Python's ints.
MASKS = {
    "causal": (lambda d: mods.causal(), lambda b, q, k: k <= q),
    "window": (lambda d: mods.sliding_window(3), lambda b, q, k: k in (q - 2, q - 1, q)),
    "two-sided": (lambda d: mods.sliding_window(2, causal=False), lambda b, q, k: -2 < q - k < 2),
    "streaming": (
        lambda d: mods.sliding_window(2) | mods.sinks(3),
        lambda b, q, k: k <= q and k in (0, 1, 2, q - 1, q),
    ),
    "prefix": (lambda d: mods.prefix_lm(4), lambda b, q, k: k <= max(q, 3)),
    "prefixes": (
        lambda d: mods.prefix_lm(on(d, PER_SEQUENCE)),
        lambda b, q, k: k <= q or k < PER_SEQUENCE[b],
    ),
    "padding": (
        lambda d: mods.key_padding(torch.arange(LENGTH, device=d) >= on(d, PER_SEQUENCE)[:, None]),
        lambda b, q, k: k >= PER_SEQUENCE[b],
    ),
    "documents": (
        lambda d: mods.documents(on(d, [DOCUMENT, START]), on(d, DOCUMENT)),
        lambda b, q, k: [DOCUMENT, START][b][q] == DOCUMENT[k],
    ),
    "packed": (
        lambda d: mods.packed_documents(on(d, OFFSETS), LENGTH) & mods.causal(),
        lambda b, q, k: START[q] <= k <= q,
    ),
    "packed without the first offset": (
        lambda d: mods.packed_documents(on(d, OFFSETS[1:]), LENGTH, mods.prefix_lm(2)),
        lambda b, q, k: DOCUMENT[q] == DOCUMENT[k] and (k <= q or k < START[q] + 2),
    ),
    "packed prefixes": (
        lambda d: mods.packed_documents(
            on(d, OFFSETS.int().repeat(2, 1)), LENGTH, mods.prefix_lm(2)
        ),
        lambda b, q, k: DOCUMENT[q] == DOCUMENT[k] and (k <= q or k < START[q] + 2),
    ),
    "neighbourhood": (
        lambda d: mods.neighbourhood((4, 6), (3, 4)),
        lambda b, q, k: k // 6 in window_of(q // 6, 3, 4) and k % 6 in window_of(q % 6, 4, 6),
    ),
    "cut neighbourhood": (
        lambda d: mods.neighbourhood((6, 4), (3, 5), inward=False),
        lambda b, q, k: abs(q // 4 - k // 4) <= 1 and abs(q % 4 - k % 4) <= 2,
    ),
    "shifted": (
        lambda d: mods.shift_mask(mods.causal(), on(d, PER_SEQUENCE)),
        lambda b, q, k: k <= q + PER_SEQUENCE[b],
    ),
    "shifted by a scalar": (
        lambda d: mods.shift_mask(mods.causal(), on(d, 2)),
        lambda b, q, k: k <= q + 2,
    ),
    "with functions": (
        lambda d: (lambda b, h, q, k: k % 2 == 0) & ~mods.causal() | (lambda b, h, q, k: q == k),
        lambda b, q, k: (k % 2 == 0 and k > q) or q == k,
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_follows_its_definition_here_and_in_torch(device, name):
    make, keeps = MASKS[name]
    positions = range(LENGTH)
    wanted = [[[[keeps(b, q, k) for k in positions] for q in positions]] for b in range(2)]
    for create in (create_mask, torch_flex.create_mask):
        assert create(make(device), 2, 1, LENGTH, LENGTH, device).tolist() == wanted


@pytest.mark.parametrize("name", [name for name in MASKS if name != "with functions"])
def test_a_mask_survives_pickling(name):
    mask = MASKS[name][0]("cpu")
    both = mask, through_pickle(~mask)
    kept, dropped = (create_mask(each, 2, 1, LENGTH, LENGTH, "cpu") for each in both)
    assert torch.equal(kept, ~dropped)


def biases(score_mod, heads, length):
    """What `score_mod` makes of a zero score: with one key kept, that is the LSE."""
    x = torch.zeros(length, heads, length, 1)
    _, lse = flex_attention(x, x, x, score_mod, mask_mod=lambda b, h, q, k: k == b, return_lse=True)
    return lse.permute(1, 2, 0)


DISTANCE = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


@pytest.mark.parametrize(
    "exponents", [[8], [1, 2, 3, 4, 5, 6, 7, 8], [2, 4, 6, 8, 1, 3]], ids=["1", "8", "6"]
)
def test_alibi_has_the_papers_slopes(exponents):
    slopes = 0.5 ** torch.tensor(exponents)
    wanted = -slopes.view(-1, 1, 1) * DISTANCE.abs()
    for heads in (len(slopes), slopes):
        torch.testing.assert_close(biases(mods.alibi(heads), len(slopes), LENGTH), wanted)


def test_relative_bias_shares_its_ends_and_follows_a_shift():
    table = torch.randn(2, 7)
    wanted = table[:, (-DISTANCE - 2).clamp(-3, 3) + 3]
    shifted = mods.shift_score(mods.relative_bias(table), 2)
    torch.testing.assert_close(biases(shifted, 2, LENGTH), wanted)


@pytest.mark.parametrize("causal", [False, True])
def test_bucketed_bias_is_t5s(causal):
    def bucket(back):
        count, distance = (12, max(back, 0)) if causal else (6, abs(back))
        exact = count // 2
        if distance >= exact:
            distance = min(exact + int(math.log(distance / exact, 20 / exact) * exact), count - 1)
        return distance + 6 * (back < 0 and not causal)

    table, buckets = torch.randn(12, 2), DISTANCE.clone().apply_(bucket)
    actual = biases(mods.bucketed_bias(table, 20, causal=causal), 2, LENGTH)
    torch.testing.assert_close(actual, table[buckets].permute(2, 0, 1))


def test_chain_applies_from_first_to_last():
    capped = mods.chain(mods.alibi(1), mods.soft_cap(0.05))
    wanted = 0.05 * torch.tanh(-DISTANCE.abs() / 256 / 0.05)
    torch.testing.assert_close(biases(capped, 1, LENGTH)[0], wanted)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copied_module_reads_its_own_parameters(duplicate):
    module = torch.nn.Module()
    module.table = torch.nn.Parameter(torch.randn(5, 5))
    parts = mods.alibi(5), mods.alibi(torch.ones(5)), mods.soft_cap(9)
    learned = mods.relative_bias(module.table), mods.bucketed_bias(module.table)
    module.score_mod = mods.shift_score(mods.chain(*parts, *learned), 1)
    twin = duplicate(module)
    result = biases(twin.score_mod, 5, LENGTH)
    assert torch.equal(result, biases(module.score_mod, 5, LENGTH))
    result.sum().backward()
    assert twin.table.grad.any()
    assert module.table.grad is None


def test_the_widest_window_keeps_every_pair():
    assert create_mask(mods.sliding_window(2**63 - 1, causal=False), 1, 1, 3, 3, "cpu").all()


def test_a_composition_is_accurate(device):
    table = torch.randn(3, 65, generator=torch.Generator().manual_seed(0)).to(device)
    score_mod = mods.chain(mods.soft_cap(2), mods.alibi(3), mods.relative_bias(table))
    local = mods.sliding_window(70) | mods.sinks(4)
    mask_mod = mods.packed_documents(on(device, [0, 30, 290]), 300, within=local)
    assert_accurate(random_inputs(Shape(300, 300, heads=3), device), score_mod, mask_mod=mask_mod)


def test_apply_sinks_is_one_more_key_with_no_value():
    x, logits = torch.randn(1, 2, 5, 8, requires_grad=True), torch.randn(2, requires_grad=True)
    output, lse = flex_attention(x, x, x, scale=1, mask_mod=~mods.causal(), return_lse=True)
    scores = (x @ x.mT).masked_fill(DISTANCE[:5, :5] >= 0, -math.inf)
    scores = torch.cat([scores, logits.view(1, 2, 1, 1).expand(1, 2, 5, 1)], -1)
    results = mods.apply_sinks(output, lse, logits), scores.softmax(-1)[..., :5] @ x
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y.sum(), (x, logits))) for y in results])


LONG = 4096
LONG_OFFSETS = torch.tensor([0, 700, 701, 1024, 3000, LONG])
SPARSE = {
    "streaming": lambda: mods.sliding_window(300) | mods.sinks(4),
    "prefixes": lambda: mods.prefix_lm(torch.tensor([1000])),
    "packed": lambda: mods.packed_documents(LONG_OFFSETS, LONG) & mods.causal(),
    "rows": lambda: mods.neighbourhood((64, 64), (7, 7)),
    "columns": lambda: mods.neighbourhood((8, 512), (3, 33)),
    "shifted": lambda: mods.shift_mask(mods.sliding_window(500), torch.tensor([77])),
}


@pytest.mark.parametrize("name", SPARSE)
def test_range_analysis_finds_every_empty_tile(name):
    x, mask_mod = torch.empty(1, 1, LONG, 8), SPARSE[name]()
    exact = create_block_mask(mask_mod, 1, 1, LONG, LONG, "cpu", 64)
    assert torch.equal(explain(x, x, x, mask_mod=mask_mod).tiles, exact.states)


def test_biases_and_shifted_masks_depend_on_the_distance_alone():
    x, offsets = torch.empty(1, 2, 4, 8), torch.tensor([3])
    parts = (
        mods.alibi(2),
        mods.relative_bias(torch.ones(2, 5)),
        mods.bucketed_bias(torch.ones(8, 2)),
    )
    score_mod = mods.shift_score(mods.chain(*parts), offsets)
    mask_mod = mods.shift_mask(mods.sliding_window(2), offsets)
    program = explain(x, x, x, score_mod, mask_mod=mask_mod).program
    assert not {"q", "k"} & set(program.replace("q - k", "").translate({40: 32, 41: 32}).split())


def test_they_can_be_made_inside_a_compiled_function():
    def layer(x, offsets):
        mask_mod = mods.packed_documents(offsets, x.size(2)) & (mods.causal() | mods.sinks(2))
        return flex_attention(
            x, x, x, mods.chain(mods.alibi(2), mods.soft_cap(5.0)), mask_mod=mask_mod
        )

    x = torch.randn(1, 2, LENGTH, 8)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, OFFSETS), layer(x, OFFSETS))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mods.sliding_window(0), ValueError, "sliding_window: size must be positive"),
        (lambda: mods.sliding_window(2**63), ValueError, rf"size must be less .* got {2**63}"),
        (lambda: mods.prefix_lm(2**64 - 1), ValueError, "prefix_lm: length must be less than"),
        (lambda: mods.sinks(1.5), TypeError, "sinks: count must be an int, got 1.5"),
        (lambda: mods.key_padding(torch.ones(2)), TypeError, "must hold bools"),
        (lambda: mods.prefix_lm(torch.ones(2)), TypeError, "must hold integers"),
        (lambda: mods.documents([0, 1]), TypeError, "ids must be a tensor, got list"),
        (lambda: mods.document_ids(OFFSETS[:0], 4), ValueError, "must start with 0"),
        (lambda: mods.document_ids(torch.tensor([0, 4, 2]), 6), ValueError, "must not decrease"),
        (lambda: mods.neighbourhood((4, 4), (5, 3)), ValueError, r"must fit .* got \(5, 3\)"),
        (lambda: mods.neighbourhood(4, (3, 3)), TypeError, "shape must be two ints, got 4"),
        (lambda: mods.soft_cap(0), ValueError, "positive and finite, got 0"),
        (lambda: mods.relative_bias(torch.ones(2, 4)), ValueError, "odd last size"),
        (lambda: mods.bucketed_bias(torch.ones(2, 4)), ValueError, "buckets for each direction"),
        (lambda: mods.chain(mods.causal()), TypeError, "must be a function, got Mask"),
        (lambda: mods.causal() & 1, TypeError, "must be a function, got int"),
    ],
)
def test_a_wrong_argument_of_a_ready_made_modification_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
