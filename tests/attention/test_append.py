"""What `append` and `share_prefix` store, against plain indexing, and what they refuse."""

import pytest
import torch
from faults import results_despite_fault
from layouts import every_other_element, misaligned, reversed_dimensions
from operator_rules import (
    captured,
    compiled_once,
    on_a_busy_side_stream,
    torch_must_not_synchronise,
)
from packed_reference import cumulative
from reference import default_dtype

import torchkeel
from torchkeel.attention import PagedCache, decode, varlen_attn

SIZES = {"batch": 3, "max_length": 400, "pages": 240, "key_heads": 2, "head_dim": 64}
UNRESERVED = "PagedCache.append: each new token must have a reserved page, got .* sequence"


def make_cache(device, reserved=(400, 400, 400), **options):
    cache = PagedCache(**SIZES | {"page_size": 5} | options, device=device)
    for sequence, length in enumerate(reserved):
        cache.reserve(sequence, length)
    return cache


def new_tokens(cache, count):
    """Packed keys and values."""
    return [
        torch.randn(count, pool.size(1), pool.size(3)).to(pool) for pool in (cache.key, cache.value)
    ]


def boundaries(cache, counts, dtype=torch.int32):
    return cumulative(counts, cache.key.device, dtype)


def append(cache, counts):
    """Returns the keys and values that each sequence got, joined along the last dimension."""
    key, value = new_tokens(cache, sum(counts))
    cache.append(key, value, cu_seq=boundaries(cache, counts))
    return torch.cat([key, value], -1).split(counts)


def stored(cache, sequence):
    """As `append` returns them."""
    pages = torch.cat([cache.key, cache.value], -1)[cache.page_table[sequence]]
    return pages.transpose(1, 2).flatten(0, 1)[: cache.lengths[sequence]]


def assert_holds(cache, *appends):
    torchkeel.check(cache.key.device)
    for sequence, parts in enumerate(zip(*appends, strict=True)):
        assert torch.equal(stored(cache, sequence), torch.cat(parts)), sequence


def assert_faults(device, message, call):
    results_despite_fault(device, message, call)
    torchkeel.check(device)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("head_dim", "value_dim"), [(192, 128), (17, 1)])
def test_each_sequence_gets_its_own_number_of_tokens(device, dtype, head_dim, value_dim):
    cache = make_cache(device, dtype=dtype, head_dim=head_dim, value_dim=value_dim)
    counts = [3, 0, 1], [300, 1, 64], [0, 0, 0], [97, 7, 0]
    assert_holds(cache, *[append(cache, some) for some in counts])


@pytest.mark.parametrize("layout", [every_other_element, misaligned, reversed_dimensions])
def test_tokens_and_boundaries_may_have_any_strides(device, layout):
    cache, counts = make_cache(device), [70, 2, 9]
    key, value = new_tokens(cache, sum(counts))
    cu_seq = boundaries(cache, counts, torch.int64).repeat_interleave(2)[::2]
    cache.append(layout(key), value, cu_seq=cu_seq)
    cache.append(*[layout(x[:6].view(3, 2, 2, 64).transpose(1, 2)) for x in (key, value)])
    both = torch.cat([key, value], -1)
    assert_holds(cache, both.split(counts), both[:6].split(2))


def test_tokens_after_the_last_boundary_are_padding(device):
    cache = make_cache(device)
    key, value = new_tokens(cache, 100)
    cache.append(key, value, cu_seq=boundaries(cache, [1, 0, 2]))
    assert_holds(cache, torch.cat([key, value], -1)[:3].split([1, 0, 2]))
    assert cache.key.count_nonzero() == key[:3].numel()


def test_tokens_are_cast_to_the_caches_dtype_and_leave_autograd(device):
    cache = make_cache(device, dtype=torch.bfloat16)
    token = torch.randn(1, 2, 1, 64, device=device, requires_grad=True)
    cache.append(token, token.double(), sequence=2)
    assert torch.equal(stored(cache, 2)[0], token[0, :, 0].repeat(1, 2).bfloat16())
    assert not cache.key.requires_grad


@pytest.mark.parametrize("is_compiled", [False, True])
def test_appending_before_any_page_was_reserved_is_an_error(device, is_compiled):
    cache = make_cache(device, reserved=(0, 0, 0))
    tokens = torch.ones(3, 2, 2, 64, device=device)
    torch.compiler.reset()
    step = torch.compile(cache.append, backend="eager") if is_compiled else cache.append
    with pytest.raises(ValueError, match="no sequence has ever had one"):
        step(tokens, tokens)
    cache.release(0)  # It says that the sequences are meant to be idle.
    step(tokens, tokens)
    cache.reserve(1, 2)
    step(tokens, tokens)
    assert cache.lengths.tolist() == [0, 2, 0]


def test_only_a_whole_batch_may_have_rows_for_idle_sequences(device):
    cache = make_cache(device, reserved=(5, 0, 5))
    tokens = torch.ones(3, 2, 2, 64, device=device)
    cache.append(tokens, tokens)
    assert_faults(device, f"{UNRESERVED} 1", lambda: cache.append(tokens[:1], tokens[:1], 1))
    assert_faults(device, f"{UNRESERVED} 1", lambda: append(cache, [0, 1, 0]))
    assert cache.lengths.tolist() == [2, 0, 2]


@pytest.mark.sanitizer
@pytest.mark.parametrize(("reserved", "count"), [(15, 16), (15, 300), (400, 401)])
def test_appending_past_the_reserved_pages_is_an_error(device, reserved, count):
    cache = make_cache(device, reserved=(5, reserved, 0))
    assert_faults(device, f"{UNRESERVED} 1", lambda: append(cache, [0, count, 0]))
    assert_holds(cache, append(cache, [5, reserved, 0]))


def test_a_step_past_the_reserved_pages_is_an_error(device):
    cache = make_cache(device, reserved=(10, 5, 0))
    append(cache, [5, 5, 0])
    tokens = torch.ones(3, 2, 1, 64, device=device)
    assert_faults(device, f"{UNRESERVED} 1", lambda: cache.append(tokens, tokens))
    assert cache.lengths.tolist() == [5 if device == "cpu" else 6, 5, 0]


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("cu_seq", "value"), [([2, 4, 6, 8], 2), ([0, 6, 4, 8], 4), ([0, 4, 6, 2**40], 2**40)]
)
def test_wrong_boundaries_are_an_error(device, cu_seq, value):
    cache, cu_seq = make_cache(device), torch.tensor(cu_seq, device=device)
    message = f"PagedCache.append: cu_seq must start at 0, .* got {value}"
    assert_faults(device, message, lambda: cache.append(*new_tokens(cache, 8), cu_seq=cu_seq))


@pytest.mark.parametrize(
    ("table", "value", "message"),
    [
        ("page_table", 240, "a page number"),
        ("lengths", -3, "a length"),
        ("lengths", 401, "a length"),
    ],
)
def test_a_wrong_entry_of_a_table_is_an_error(device, table, value, message):
    cache = make_cache(device)
    getattr(cache, table)[1] = value
    assert_faults(device, f"{message} must .* got {value}", lambda: append(cache, [1, 1, 1]))


def test_wrong_packed_arguments_are_named():
    cache = make_cache("cpu")
    tokens, cu_seq = new_tokens(cache, 3), boundaries(cache, [1, 1, 1])
    with pytest.raises(TypeError, match="cu_seq must be a tensor, got list"):
        cache.append(*tokens, cu_seq=[0, 1, 2, 3])
    with pytest.raises(ValueError, match=r"cu_seq must have shape \(4,\), got \(3,\)"):
        cache.append(*tokens, cu_seq=cu_seq[1:])
    with pytest.raises(ValueError, match="cu_seq must have dtype int32 or int64, got float32"):
        cache.append(*tokens, cu_seq=cu_seq.float())
    with pytest.raises(ValueError, match=r"value must have shape \(3, 2, 64\), got \(2, 2, 64\)"):
        cache.append(tokens[0], tokens[1][1:], cu_seq=cu_seq)
    with pytest.raises(ValueError, match="at most one of sequence and cu_seq"):
        cache.append(*tokens, 0, cu_seq=cu_seq)


@pytest.mark.parametrize("length", [0, 3, 10, 12])
def test_sequences_that_share_a_prefix_grow_apart(device, length):
    cache = make_cache(device, reserved=(20,))
    prompt = append(cache, [12, 0, 0])[0]
    cache.share_prefix(0, 1, length)
    cache.share_prefix(1, 2, length)
    assert cache.free_pages == 240 - 4 - (2 if length % 5 else 0)
    for sequence in (1, 2):
        cache.reserve(sequence, 20)
    assert_holds(cache, [prompt, prompt[:length], prompt[:length]], append(cache, [8, 7, 6]))


def test_prefill_reads_shared_and_appended_pages(device):
    cache, counts = make_cache(device, reserved=(20,), dtype=default_dtype(device)), [1, 9, 0]
    prompt = append(cache, [12, 0, 0])[0]
    cache.share_prefix(0, 1, 7)
    cache.reserve(1, 20)
    new = append(cache, counts)
    query, cu_seq = new_tokens(cache, 10)[0], boundaries(cache, counts)
    pools = cache.key.transpose(1, 2), cache.value.transpose(1, 2)
    tables = {"seqused_k": cache.lengths, "block_table": cache.page_table}
    output = varlen_attn(query, *pools, cu_seq, window_size=(-1, 0), **tables)
    unpaged = torch.cat([prompt, new[0], prompt[:7], new[1]]).chunk(2, -1)
    wanted = varlen_attn(
        query, *unpaged, cu_seq, boundaries(cache, [13, 16, 0]), window_size=(-1, 0)
    )
    torch.testing.assert_close(output, wanted)


def test_a_shared_page_is_free_when_its_last_holder_is_released(device):
    cache = make_cache(device, reserved=(10,), pages=4)
    prompt = append(cache, [10, 0, 0])[0]
    cache.share_prefix(0, 1, 7)
    cache.release(0)
    assert cache.free_pages == 2
    cache.reserve(2, 10)
    assert_holds(cache, [prompt[:0], prompt[:7], prompt[:0]], append(cache, [0, 0, 10]))
    cache.release(1)
    cache.release(2)
    assert cache.free_pages == 4


def test_a_shared_page_cannot_be_written_until_the_others_let_go(device):
    cache = make_cache(device, reserved=(10,))
    prompt = append(cache, [10, 0, 0])[0]
    cache.share_prefix(0, 1, 10)
    cache.lengths[0] = 8  # As when draft tokens are rejected.
    assert_faults(device, "that sequences share, got page 1", lambda: append(cache, [1, 0, 0]))
    assert torch.equal(stored(cache, 1), prompt)
    cache.release(1)
    assert_holds(cache, [prompt[:8], prompt[:0], prompt[:0]], append(cache, [1, 0, 0]))


def test_evicted_pages_of_a_prefix_stay_evicted(device):
    cache = make_cache(device, reserved=(15,))
    append(cache, [15, 0, 0])
    cache.page_table[0, :2] = -1
    cache.share_prefix(0, 1, 7)
    cache.share_prefix(0, 2, 15)
    assert cache.page_table[1:, :3].tolist() == [[-1, -1, -1], [-1, -1, 2]]


def test_a_prefix_longer_than_its_source_is_an_error(device):
    cache = make_cache(device, reserved=(20,))
    append(cache, [6, 0, 0])
    with pytest.raises(ValueError, match="length must be from 0 to that of sequence 0, got 21"):
        cache.share_prefix(0, 1, 21)

    def share_and_use():
        cache.share_prefix(0, 1, 7)
        append(cache, [0, 1, 0])

    assert_faults(device, "length must be from 0 to .* got -?7", share_and_use)


def test_sharing_that_is_refused_changes_nothing():
    cache = make_cache("cpu", reserved=(10, 5), pages=3)
    append(cache, [10, 0, 0])
    with pytest.raises(ValueError, match="target must have no pages, got sequence 1 with 1"):
        cache.share_prefix(0, 1, 5)
    with pytest.raises(ValueError, match="7 tokens need 1 more pages, and 0 are free"):
        cache.share_prefix(0, 2, 7)
    with pytest.raises(IndexError, match="target must be from 0 to 2, got 3"):
        cache.share_prefix(0, 3, 5)
    cache.release(0)
    assert (cache.free_pages, cache.lengths.tolist()) == (2, [0, 0, 0])


@pytest.mark.parametrize("form", ["packed", "batch", "sequence"])
def test_the_operator_passes_opcheck(device, form):
    cache = make_cache(device, reserved=(10, 10, 10), pages=6)
    batch = torch.randn(2, 3, 2, 2, 64, device=device)
    tokens = {
        "packed": (*new_tokens(cache, 4), boundaries(cache, [1, 0, 3]), None),
        "batch": (*batch, None, None),
        "sequence": (*batch[:, :1], None, 2),
    }[form]
    tables = cache.lengths, cache.page_table, torch.zeros(6, dtype=torch.bool, device=device)
    arguments = *tokens, cache.key, cache.value, *tables
    torch.library.opcheck(torch.ops.torchkeel.append_to_cache.default, arguments)


@pytest.mark.parametrize("tokens", [0, 2, 300])
def test_storing_tokens_returns_the_new_lengths_and_leaves_the_old_ones(device, tokens):
    new = torch.randn(2, 3, tokens, 2, 64, device=device)
    rows, lengths = torch.zeros(2, 4, 310, 2, 64, device=device), torch.tensor([0, 7, 1]).int()
    arguments = *new, None, *map(torch.clone, rows), lengths.to(device, copy=True), None, None, None
    after = torch.ops.torchkeel.store_tokens(*arguments)
    assert (after.tolist(), arguments[5].tolist()) == ((lengths + tokens).tolist(), [0, 7, 1])
    for sequence, length in enumerate(lengths):
        rows[:, sequence, length : length + tokens] = new[:, sequence]
    assert torch.equal(torch.stack(arguments[3:5]), rows)
    if tokens == 2:
        torch.library.opcheck(torch.ops.torchkeel.store_tokens.default, arguments)


def test_one_compiled_graph_appends_any_numbers_of_tokens(device):
    cache, appends = make_cache(device), []
    compiled = compiled_once(lambda *x: cache.append(*x[:2], cu_seq=x[2]), "aot_eager")
    for counts in ([5, 0, 2], [1, 100, 1]):
        key, value = new_tokens(cache, sum(counts))
        compiled(key, value, boundaries(cache, counts))
        appends.append(torch.cat([key, value], -1).split(counts))
    assert_holds(cache, *appends)


def test_a_cache_works_in_inference_mode(device):
    with torch.inference_mode():
        cache = make_cache(device)
        assert_holds(cache, append(cache, [1, 2, 3]))


def test_autograd_notices_that_the_pages_have_changed(device):
    cache = make_cache(device)
    product = (torch.ones((), device=device, requires_grad=True) * cache.key).sum()
    append(cache, [1, 0, 0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.gpu
def test_one_cuda_graph_appends_any_numbers_of_tokens_and_records_faults():
    cache, appends = make_cache("cuda"), []
    (key, value), cu_seq = new_tokens(cache, 200), boundaries(cache, [0, 0, 0])
    graph, _ = captured(lambda: cache.append(key, value, cu_seq=cu_seq))
    for counts in ([1, 1, 1], [0, 199, 1], [130, 7, 0]):
        cu_seq.copy_(boundaries(cache, counts))
        both = torch.cat([key.normal_(), value.normal_()], -1)
        graph.replay()
        appends.append(both[: sum(counts)].split(counts))
    cu_seq.copy_(boundaries(cache, [0, 200, 0]))
    assert_faults("cuda", f"{UNRESERVED} 1. An earlier call on cuda", graph.replay)
    assert_holds(cache, *appends)


@pytest.mark.gpu
def test_the_next_call_raises_a_fault_once():
    cache, query = make_cache("cuda", reserved=(5,)), torch.ones(3, 2, 1, 64, device="cuda")
    arguments = query, cache.key, cache.value, cache.lengths
    append(cache, [6, 0, 0])
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=f"{UNRESERVED} 0. An earlier call on cuda"):
        decode(*arguments, page_table=cache.page_table)
    assert not decode(*arguments, page_table=cache.page_table).any()


@pytest.mark.gpu
def test_many_blocks_of_a_sequence_agree_on_its_length():
    sizes = {"max_length": 5000, "pages": 3000, "key_heads": 8, "head_dim": 128}
    cache = make_cache("cuda", reserved=(5000, 5000, 5000), **sizes)
    counts = [4999, 1, 3000]
    (key, value), cu_seq = new_tokens(cache, sum(counts)), boundaries(cache, counts)
    for _ in range(200):
        cache.lengths.zero_()
        cache.append(key, value, cu_seq=cu_seq)
    assert_holds(cache, torch.cat([key, value], -1).split(counts))


@pytest.mark.gpu
def test_an_append_runs_on_the_current_stream():
    cache, counts = make_cache("cuda"), [100, 0, 3]
    tokens, cu_seq = new_tokens(cache, sum(counts)), boundaries(cache, counts)

    def run(tokens):
        cache.lengths.zero_()
        cache.append(*tokens, cu_seq=cu_seq)

    on_a_busy_side_stream(run, new_tokens(cache, sum(counts)), tokens)
    assert_holds(cache, torch.cat(tokens, -1).split(counts))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_sharing_and_releasing_do_not_synchronise():
    cache = make_cache("cuda", reserved=(20,))
    prompt = append(cache, [12, 0, 0])[0]
    with torch_must_not_synchronise():
        cache.share_prefix(0, 1, 12)
        cache.release(0)
    assert torch.equal(stored(cache, 1), prompt)
