"""`varlen_attn` with a block table gives what the same keys would give unpaged."""

import functools

import pytest
import torch
from faults import assert_spoils_only, results_despite_fault
from layouts import every_other_element, misaligned, transposed
from nests import assert_same, fill
from operator_rules import captured_after_warm_up, compiled_once
from packed_reference import CAUSAL, Packed, Paged, cumulative

from torchkeel.attention import varlen_attn
from torchkeel.testing.footprint import peak_bytes

QUERIES = [150, 1, 0, 9, 70, 3]
KEYS = [290, 130, 4, 257, 33, 0]


def paged_on(device, page_size=16, **options):
    return Paged(Packed(device, QUERIES, KEYS, spare=3, **options), page_size)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "page_size", [1, 48, *[pytest.param(n, marks=pytest.mark.sanitizer) for n in (7, 16, 256)]]
)
def test_small_odd_and_large_pages_are_accurate(device, page_size, dtype):
    paged = paged_on(device, page_size, dtype=dtype)
    for window in (-1, -1), CAUSAL, (40, 3):
        paged.assert_accurate(window_size=window)


@pytest.mark.parametrize("heads", [(2, 2), (8, 2), (7, 1), (16, 1)], ids=str)
def test_one_call_serves_long_chunks_and_a_few_tokens(device, heads):
    queries, keys = [1, 2, 135, 5, 8, 9], [260, 17, 200, 5, 256, 129]
    packed = Packed(device, queries, keys, dims=(128, 128), heads=heads)
    Paged(packed, 16).assert_accurate(window_size=CAUSAL)


def test_single_tokens_on_long_caches_are_accurate(device):
    packed = Packed(device, [1, 1, 4], [4500, 700, 2049], dims=(128, 128))
    for page_size in 16, 256:
        Paged(packed, page_size).assert_accurate(window_size=CAUSAL)


@pytest.mark.parametrize("dims", [(72, 72), (192, 128), (17, 33)], ids=str)
def test_odd_and_unequal_head_dimensions_take_pages(device, dims):
    paged_on(device, dims=dims).assert_accurate(window_size=CAUSAL)


def test_the_lengths_are_seqused_k_or_else_the_differences_of_cu_seq_k(device):
    paged = paged_on(device)
    wanted, starts = paged.run(), cumulative(KEYS, device)
    assert_same(paged.run(cu_seq_k=starts, seqused_k=None), wanted)
    assert_same(paged.run(cu_seq_k=starts * 2), wanted)
    itself = Paged(Packed(device, QUERIES), 16)
    assert_same(itself.run(seqused_k=None), itself.run())


def test_sequences_may_share_pages(device):
    packed = Packed(device, QUERIES, KEYS)
    for tensor in packed.inputs[1:3]:
        tensor[[1, 3], :, :96] = tensor[0, :, :96].clone()
    paged = Paged(packed, 16)
    paged.key[paged.table[[1, 3], :6].long()] = torch.nan
    paged.table[[1, 3], :6] = paged.table[0, :6].clone()
    paged.assert_accurate(window_size=CAUSAL)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("page_size", "evicted"), [(7, [2, 3, 30]), (16, [*range(9), 12]), (256, [0])], ids=str
)
def test_page_minus_one_masks_its_keys(device, page_size, evicted, dtype):
    paged = paged_on(device, page_size, dtype=dtype)
    paged.table[:, evicted] = -1

    def is_resident(b, h, q, k):
        return paged.table[b, k // page_size] != -1

    for window in (-1, -1), CAUSAL:
        paged.packed.check(paged.run(window_size=window), None, is_resident, window)


def test_modifications_count_from_the_first_query_and_the_first_key(device):
    paged = paged_on(device)
    cached = torch.tensor(KEYS, device=device) - torch.tensor(QUERIES, device=device)
    bias = torch.linspace(-2, 2, len(KEYS) * max(KEYS), device=device).view(len(KEYS), -1).sin()

    def score_mod(score, b, h, q, k):
        return score - (q + cached[b] - k).abs() * torch.exp2(-(h + 3.0)) + bias[b, k]

    def mask_mod(b, h, q, k):
        return (q + cached[b] - k < 100) | (k < h)

    paged.assert_accurate(score_mod=score_mod, mask_mod=mask_mod, window_size=CAUSAL)


def test_dropout_keeps_the_pairs_that_it_keeps_without_pages(device):
    packed = Packed(device, [40, 1, 3], [60, 64, 9])
    packed.inputs.query.zero_()
    packed.inputs.value[:] = torch.eye(64)  # The output then shows the mask.
    masks = []
    for run in packed.run, Paged(packed, 16).run:
        torch.manual_seed(0)
        masks.append(run(dropout_p=0.5).output != 0)
    assert torch.equal(*masks)


def heads_before_slots(pool):
    return pool.transpose(1, 2).contiguous().transpose(1, 2)


@pytest.mark.parametrize("layout", [heads_before_slots, misaligned, transposed])
def test_takes_any_strides_and_index_dtype(device, layout):
    paged = paged_on(device)
    paged.key, paged.value = layout(paged.key), layout(paged.value)
    paged.table = transposed(paged.table.long())
    paged.packed.check(paged.run(seqused_k=every_other_element(paged.packed.keys.lengths.long())))


@pytest.mark.parametrize("pool", [(0, 16), (3, 0)], ids=str)
def test_an_empty_pool_gives_zeros(device, pool):
    paged = Paged(Packed(device, [5, 70], [0, 0]), 16)
    paged.key = paged.value = paged.key.new_empty(*pool, 2, 64)
    paged.assert_accurate()


def test_compiles_once_and_takes_the_pools_dtype_under_autocast(device):
    compiled = compiled_once(varlen_attn, "aot_eager")
    for queries, keys in (QUERIES, KEYS), ([9, 140, 30], [20, 400, 30]):
        paged = Paged(Packed(device, queries, keys, dtype=torch.bfloat16), 16)
        wanted = paged.run(window_size=CAUSAL)
        assert_same(paged.run(attend=compiled, window_size=CAUSAL), wanted)
    paged.query = paged.query.float()
    with torch.autocast(device, torch.float16), torch.inference_mode():
        results = paged.attend(window_size=CAUSAL)
    assert_same(paged.packed.unpack(*results), wanted)


@pytest.mark.gpu
def test_a_bias_for_each_sequence_takes_no_memory_for_unused_pages():
    paged = paged_on("cuda")
    paged.table = torch.nn.functional.pad(paged.table, (0, 2**16), value=-1)
    cached = paged.packed.keys.lengths - paged.packed.queries.lengths

    def alibi(score, b, h, q, k):
        return score - (q + cached[b] - k).abs() * torch.exp2(-1.0 - h)

    paged.assert_accurate(score_mod=alibi)
    assert peak_bytes(lambda: paged.attend(score_mod=alibi), "cuda") < 2**24


def test_gradients_are_refused():
    paged, weight = paged_on("cpu"), torch.ones(4, requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"^varlen_attn: .* a captured tensor requires"):
        paged.run(score_mod=lambda score, b, h, q, k: score * weight[h])
    paged.value.requires_grad_()
    with pytest.raises(NotImplementedError, match=r"no gradients with a block_table .*, but value"):
        paged.run()
    with torch.no_grad():
        paged.assert_accurate()


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_lengths_and_pages():
    def step(queries, keys):
        packed = Packed("cuda", queries, keys, spare=160 - sum(queries))
        return Paged(packed, 16)

    def tensors(paged):
        indices = paged.packed.queries.starts, paged.packed.keys.lengths
        return paged.query, paged.key, paged.value, paged.table, *indices

    first = step([150, 1, 9], [300, 20, 9])
    graph, results = captured_after_warm_up(lambda: first.attend(window_size=CAUSAL))
    for later in step([1, 1, 1], [129, 300, 1]), step([0, 60, 100], [0, 77, 300]):
        fill(tensors(first), tensors(later))
        graph.replay()
        later.packed.check(later.packed.unpack(*results), window_size=CAUSAL)


def check_fault(paged, message, sequence, **changes):
    wanted, call = paged.run(), functools.partial(paged.attend, **changes)
    if results := results_despite_fault(paged.query.device, f"^varlen_attn: {message}\\b", call):
        assert_spoils_only(sequence, paged.packed.unpack(*results), wanted)


@pytest.mark.sanitizer
@pytest.mark.parametrize("queries", [[70, 1], [1, 1]], ids=str)
@pytest.mark.parametrize("page", [-2, 20, 2**32, -(2**62)])
def test_a_page_outside_the_pool_is_a_fault(device, queries, page):
    paged = Paged(Packed(device, queries, [130, 40]), 16)
    table = paged.table.long()
    table[0, 3] = page
    check_fault(paged, f"a page number .* got {page}", 0, block_table=table)


@pytest.mark.sanitizer
@pytest.mark.parametrize("length", [-1, 161, 2**32 + 5])
def test_a_length_outside_the_block_table_is_a_fault(device, length):
    paged = Paged(Packed(device, [70, 1], [130, 40]), 16)
    lengths = torch.tensor([length, 40], device=device)
    check_fault(paged, f"a length .* got {length}", 0, seqused_k=lengths)


@pytest.mark.parametrize(
    ("boundaries", "message"),
    [
        ([5, 135, 175], "cu_seq_k .* got 5"),
        ([0, 130, 90], "cu_seq_k .* got 90"),
        ([0, 161, 201], "a length .* got 161"),
    ],
    ids=str,
)
def test_wrong_boundaries_that_give_the_lengths_are_a_fault(device, boundaries, message):
    paged = Paged(Packed(device, [70, 1], [130, 40]), 16)
    starts = torch.tensor(boundaries, device=device)
    call = functools.partial(paged.attend, cu_seq_k=starts, seqused_k=None)
    results = results_despite_fault(device, f"^varlen_attn: {message}\\b", call)
    assert results is None or results[0].isnan().any()


X, POOL, TABLE = torch.zeros(9, 2, 8), torch.zeros(3, 16, 2, 8), torch.tensor([[0], [2]])
WRONG_CALLS = [
    ({"key": X}, ValueError, r"key must be \[pages, page_size, heads, dimension\], got shape \(9,"),
    ({"value": POOL[:2]}, ValueError, "same number of pages, got 3 and 2"),
    ({"value": POOL[:, :8]}, ValueError, "same page size, got 16 and 8"),
    ({"block_table": [[0], [2]]}, TypeError, "block_table must be a tensor, got list"),
    ({"block_table": TABLE[0]}, ValueError, "block_table must have 2 dimensions"),
    ({"block_table": TABLE[:1]}, ValueError, r"block_table must have shape \[2, 1\], got \[1, 1\]"),
    ({"block_table": TABLE.short()}, ValueError, "must have dtype int32 or int64, got int16"),
    ({"block_table": TABLE.expand(2, 2**27)}, ValueError, r"fewer than 2\^31 keys"),
]


@pytest.mark.parametrize(("changes", "error", "message"), WRONG_CALLS)
def test_a_wrong_call_is_named(changes, error, message):
    arguments = {"query": X, "key": POOL, "value": POOL, "block_table": TABLE}
    with pytest.raises(error, match=f"^varlen_attn: .*{message}"):
        varlen_attn(cu_seq_q=cumulative([4, 5], "cpu"), **arguments | changes)
