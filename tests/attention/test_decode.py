"""`decode` and `PagedCache`, against the float64 oracle run on each sequence alone."""

import functools
import math

import pytest
import torch
from decode_reference import LENGTHS, Case
from faults import assert_spoils_only, results_despite_fault
from layouts import every_other_element, heads_interleaved, surrounded, transposed
from nests import assert_same
from operator_rules import OperatorSpy, captured, compiled_once, in_many_threads, side_stream
from reference import Shape, assert_accurate, default_dtype, random_inputs
from torch.utils.checkpoint import checkpoint

from torchkeel.attention import PagedCache, _tracer, create_block_mask, decode, flex_attention


def window(b, h, q, k):
    return (q - k < 70) | (k < 4)


def alibi(score, b, h, q, k):
    return score - (q - k) * torch.exp2(-(h + 1.0)) + b * k * 0.01


@pytest.fixture
def case(device):
    return Case(device)


@pytest.mark.parametrize(
    ("queries", "heads", "dims", "dtype"),
    [
        (1, (8, 2), (128, 128), torch.bfloat16),
        (1, (2, 2), (64, 64), torch.float16),
        (3, (7, 1), (72, 40), None),
        (2, (19, 1), (256, 192), None),
        (37, (3, 1), (8, 16), None),
        (3, (6, 2), (130, 33), torch.float32),
        (2, (3, 1), (20, 7), torch.bfloat16),
    ],
)
@pytest.mark.parametrize("splits", [0, 1, 3])
def test_several_groups_dimensions_and_numbers_of_queries_are_accurate(
    device, queries, heads, dims, dtype, splits
):
    case = Case(device, LENGTHS, queries, heads, dims, dtype)
    case.check(case.run(splits=splits))


def test_float32_takes_pages_and_modifications(device):
    case = Case(device, [300, 130, 2], queries=3, dtype=torch.float32)
    key, value, table = case.paged(7)
    options = {"mask_mod": window, "page_table": table, "return_lse": True}
    case.check(decode(case.query, key, value, case.lengths, alibi, **options), alibi, window)


def test_a_long_cache_is_split(device):
    case = Case(device, [4500], heads=(2, 1))
    case.check(case.run())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("queries", [3, 37])
def test_unless_causal_every_query_sees_every_key(device, queries, dtype):
    case = Case(device, queries=queries, dtype=dtype)
    case.check(case.run(causal=False), is_causal=False)


def test_unless_causal_a_negative_position_is_a_fault_only_if_it_is_read(device):
    case = Case(device, [130, 1, 0], queries=3)

    def by_key(b, h, q, k):
        return k % 7 != h + 1

    case.check(case.run(mask_mod=by_key, causal=False), mask_mod=by_key, is_causal=False)
    call = functools.partial(case.run, alibi, mask_mod=window, causal=False)
    results = results_despite_fault(device, "^decode: a query's position .* position -[12]", call)
    assert results is None or results[0][1, :, :2].isnan().all()
    case.lengths[1] = 0
    case.check(call(), alibi, window, is_causal=False)


def test_the_causal_mask_needs_no_program(case):
    case.query = case.query.expand(-1, -1, 3, -1)
    with OperatorSpy(lambda operator, arguments, results: arguments[0]) as spy:
        decode(*case.arguments)
    assert spy.seen == [""]


@pytest.mark.parametrize("queries", [1, 5])
def test_modifications_see_absolute_positions(device, queries):
    case = Case(device, [300, 130, 2], queries)
    case.check(case.run(alibi, mask_mod=window, splits=2), alibi, window)


def test_modifications_can_read_tensors_and_differ_within_a_group(device):
    case = Case(device, [300, 130], queries=2)
    documents = (torch.arange(320, device=device) // 90).expand(2, -1)
    bias = torch.linspace(-2, 2, 6 * 320, device=device).view(6, 320)

    def score_mod(score, b, h, q, k):
        return 5 * torch.tanh(score / 5) + bias[h, k]

    def mask_mod(b, h, q, k):
        return ((documents[b, q] == documents[b, k]) | (h == 1)) & (h != 3)

    case.check(case.run(score_mod, mask_mod=mask_mod), score_mod, mask_mod)


def test_keys_far_outside_a_window_are_not_read(device):
    case = Case(device, [900])
    wanted = case.run(mask_mod=window)
    case.value[:, :, 128:640] = math.nan
    assert_same(case.run(mask_mod=window), wanted)


@pytest.mark.parametrize("page_size", [1, 7, 16, 256])
def test_small_odd_and_large_pages_give_the_bits_of_a_contiguous_cache(case, page_size):
    key, value, table = case.paged(page_size)
    options = {"return_lse": True, "splits": 2}
    paged = decode(case.query, key, value, case.lengths, page_table=table, **options)
    assert_same(paged, case.run(splits=2))


@pytest.mark.sanitizer
def test_page_minus_one_has_no_keys_and_pages_past_a_length_are_not_read(case):
    key, value, table = case.paged(16)
    table[:, 2], table[:, -1] = -1, 2**40
    results = decode(case.query, key, value, case.lengths, page_table=table, return_lse=True)
    case.check(results, mask_mod=lambda b, h, q, k: k // 16 != 2)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("page", [-2, 80, 2**32, -(2**62)])
def test_a_page_outside_the_pool_is_a_fault(device, page, dtype):
    case = Case(device, dtype=dtype)
    key, value, table = case.paged(16)
    tensors = case.query, key, value, case.lengths
    call = functools.partial(decode, *tensors, page_table=table, return_lse=True, splits=2)
    wanted = call()
    table[0, 2] = page
    if results := results_despite_fault(device, f"^decode: a page number .* got {page}\\b", call):
        assert_spoils_only(0, results, wanted)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("length", [-1, 321, 2**40, -(2**40) + 5])
def test_a_length_outside_the_cache_is_a_fault(device, length, dtype):
    case = Case(device, dtype=dtype)
    wanted = case.run()
    case.lengths = torch.tensor([length, *LENGTHS[1:]], device=device)
    if results := results_despite_fault(device, f"^decode: a length .* got {length}\\b", case.run):
        assert_spoils_only(0, results, wanted)


@pytest.mark.gpu
def test_the_next_call_raises_a_fault_and_the_one_after_it_works():
    case = Case("cuda")
    decode(*case.arguments[:3], case.lengths - 1)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"^decode: a length .* got -1\b"):
        case.run()
    case.check(case.run())


def test_with_fixed_splits_a_sequence_does_not_depend_on_its_batch(case):
    alone = decode(*[tensor[:1] for tensor in case.arguments], splits=3)
    assert torch.equal(alone, decode(*case.arguments, splits=3)[:1])


@pytest.mark.parametrize(
    "layout",
    [surrounded, lambda x: surrounded(x, margin=1), heads_interleaved, transposed],
)
def test_takes_any_strides_and_storage_offset(case, layout):
    key, value, table = case.paged(16)
    lengths = every_other_element(case.lengths)
    tensors = map(layout, (case.query, key, value))
    case.check(decode(*tensors, lengths, page_table=transposed(table), return_lse=True))


@pytest.mark.parametrize("sizes", [(0, 2, 1, 9), (2, 0, 1, 9), (2, 2, 0, 9), (2, 2, 1, 0)])
def test_empty_tensors_give_zeros(device, sizes):
    batch, heads, queries, capacity = sizes
    query = torch.ones(batch, heads, queries, 64, device=device, dtype=default_dtype(device))
    cache = query.new_ones(batch, heads, capacity, 64)
    output, lse = decode(query, cache, cache, query.new_zeros(batch).int(), return_lse=True)
    assert output.shape == query.shape
    assert not output.any()
    assert lse.isneginf().all()


def test_nan_inside_a_sequence_reaches_its_output_alone(case):
    case.key[0, 0, 200] = math.nan
    spoiled = case.run(splits=3)[0].isnan().all(-1).squeeze(-1)
    assert spoiled.nonzero().tolist() == [[0, 0], [0, 1], [0, 2]]


@pytest.mark.parametrize("queries", [1, 3])
def test_flex_attention_with_few_queries_is_accurate_in_both_passes(device, queries):
    inputs = random_inputs(Shape(queries, 333, heads=6, key_heads=2), device, grad_lse=True)
    assert_accurate(inputs, alibi, mask_mod=lambda b, h, q, k: (k > 100 * q) & (h != 2))


def test_flex_attention_with_few_queries_follows_a_block_mask_and_decodes(device):
    case = Case(device, [300, 300])
    tensors = case.query, case.key[:, :, :300], case.value[:, :, :300]
    plain = flex_attention(*tensors, enable_gqa=True)
    assert torch.equal(plain, decode(*tensors, case.lengths))

    def mask_mod(b, h, q, k):
        return k > 50 * h + b

    blocks = create_block_mask(mask_mod, 2, 6, 1, 300, device, BLOCK_SIZE=32)
    results = flex_attention(*tensors, block_mask=blocks, enable_gqa=True, return_lse=True)
    case.check(results, mask_mod=mask_mod)


def test_inference_mode_autocast_checkpoints_and_threads_change_nothing(device):
    case = Case(device, dtype=torch.bfloat16)
    wanted = decode(*case.arguments)
    with torch.inference_mode():
        assert torch.equal(decode(*case.arguments), wanted)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(decode(case.query.float(), *case.arguments[1:]), wanted)
    assert torch.equal(checkpoint(decode, *case.arguments, use_reentrant=False), wanted)
    for _, output in in_many_threads(lambda _: decode(*case.arguments), range(8)):
        assert torch.equal(output, wanted)


def test_passes_opcheck(case):
    key, value, table = case.paged(16)
    traced = _tracer.trace(_tracer.Mods(alibi, window), case.query.device)
    arguments = *traced, case.query, key.nan_to_num(), value.nan_to_num(), case.lengths, table
    torch.library.opcheck(torch.ops.torchkeel.decode_attention.default, (*arguments, 0.125, 0))


def test_one_compiled_graph_serves_growing_lengths(device):
    case = Case(device, [40, 9], queries=2)

    def step(*arguments):
        return decode(*arguments, alibi, mask_mod=window)

    compiled = compiled_once(step, "aot_eager", dynamic=None)
    for missing in (5, 0):
        arguments = *case.arguments[:3], case.lengths - missing
        assert torch.equal(compiled(*arguments), step(*arguments))


def test_gradients_are_refused(case):
    weight = torch.ones(6, device=case.query.device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="captured tensor"):
        case.run(lambda score, b, h, q, k: score * weight[h])
    case.query.requires_grad_()
    with pytest.raises(NotImplementedError, match="decode: there are no gradients, but query"):
        case.run()
    with torch.no_grad():
        assert not case.run(lambda score, b, h, q, k: score * weight[h])[0].requires_grad


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": [3, 3]}, TypeError, "lengths must be a tensor, got list"),
        ({"lengths": torch.ones(2)}, ValueError, "lengths must have dtype int32 or int64"),
        ({"lengths": torch.ones(3).int()}, ValueError, r"lengths must have shape \[2\]"),
        ({"lengths": torch.ones(2, device="meta")}, ValueError, "lengths must be on the query's"),
        ({"query": torch.ones(2, 4, 8)}, ValueError, "query must have 4 dimensions"),
        ({"query": torch.ones(2, 3, 1, 8)}, ValueError, r"query heads \(3\) must be a multiple"),
        ({"query": torch.ones(2, 4, 1, 8).half()}, ValueError, "key must have dtype float16"),
        ({"key": torch.ones(2, 2, 5, 4)}, ValueError, r"key must have shape \[2, 2, 5, 8\]"),
        ({"value": torch.ones(2, 2, 4, 8)}, ValueError, r"value must have shape \[2, 2, 5, 8\]"),
        (dict.fromkeys(["key", "value"], torch.ones(3, 2, 5, 8)), ValueError, "without a page"),
        ({"page_table": torch.ones(2).int()}, ValueError, "page_table must have 2 dimensions"),
        ({"page_table": torch.ones(3, 1).int()}, ValueError, "page_table must have shape"),
        ({"scale": math.inf}, ValueError, "scale must be finite"),
        ({"splits": -1}, ValueError, "splits must be from 0 to 1024, got -1"),
        ({"mask_mod": torch.ones(5)}, TypeError, "mask_mod must be a function"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    cache, lengths = torch.ones(2, 2, 5, 8), torch.tensor([3, 3])
    arguments = {"query": torch.ones(2, 4, 1, 8), "key": cache, "value": cache, "lengths": lengths}
    with pytest.raises(error, match=f"decode: {message}"):
        decode(**arguments | change)


def small_cache(device, **options):
    sizes = {"batch": 3, "max_length": 40, "pages": 8, "key_heads": 2, "head_dim": 64}
    return PagedCache(**sizes | options, page_size=8, dtype=default_dtype(device), device=device)


def attend_to(cache, query):
    tensors = query, cache.key, cache.value, cache.lengths
    return decode(*tensors, page_table=cache.page_table, return_lse=True)


def test_a_paged_cache_holds_prompts_and_steps_and_reuses_pages(device):
    case = Case(device, [33, 0, 9])
    cache = small_cache(device)
    cache.reserve(1, 40)
    cache.append(case.key[1:2, :, :40], case.value[1:2, :, :40], sequence=1)
    cache.release(1)
    for sequence, length in ((0, 33), (2, 9)):
        cache.reserve(sequence, length)
        prompt = slice(sequence, sequence + 1), slice(None), slice(length - 1)
        cache.append(case.key[prompt], case.value[prompt], sequence)
    last = torch.arange(3), slice(None), torch.tensor([32, 0, 8])
    cache.append(case.key[last][:, :, None], case.value[last][:, :, None])
    assert (cache.lengths.tolist(), cache.free_pages) == ([33, 0, 9], 1)
    case.check(attend_to(cache, case.query))


def test_a_paged_cache_refuses_what_it_cannot_hold():
    cache = small_cache("cpu", pages=2)
    with pytest.raises(ValueError, match="17 tokens need 3 more pages, and 2 are free"):
        cache.reserve(0, 17)
    with pytest.raises(ValueError, match="length must be from 0 to 40, got 41"):
        cache.reserve(0, 41)
    with pytest.raises(IndexError, match="sequence must be from 0 to 2, got 3"):
        cache.release(3)
    with pytest.raises(ValueError, match=r"key must have shape \(3, 2, 1, 64\)"):
        cache.append(torch.ones(1, 2, 1, 64), torch.ones(3, 2, 1, 64))
    assert cache.free_pages == 2


@pytest.mark.gpu
def test_one_cuda_graph_appends_and_decodes_as_the_lengths_grow():
    case = Case("cuda", [20, 20, 20])
    cache = small_cache("cuda", pages=9)
    new = torch.zeros_like(torch.stack([case.key, case.value])[..., :1, :])

    def step():
        cache.append(*new)
        return attend_to(cache, case.query)

    cache.release(0)
    step()  # Every sequence is idle, so this only compiles.
    graph, results = captured(step)
    for length in range(1, 21):
        for sequence in range(3):
            cache.reserve(sequence, length)
        new.copy_(torch.stack([case.key, case.value])[..., length - 1 : length, :])
        graph.replay()
        if length in (1, 9, 20):
            case.lengths.fill_(length)
            case.check(results)


@pytest.mark.gpu
def test_repeats_on_a_side_stream_give_the_same_bits():
    case = Case("cuda", [4500, 700], heads=(8, 2), dims=(128, 128))
    wanted = case.run()
    with side_stream():
        for _ in range(200):
            assert_same(decode(*case.arguments, return_lse=True), wanted)


@pytest.mark.gpu
def test_pages_may_lie_past_two_to_the_31_elements():
    case = Case("cuda", [100], heads=(2, 1))
    key, value, table = case.paged(16)
    first = 2**31 // key[0].numel()
    pool = key.new_empty(first + 2 * len(key), *key.shape[1:])
    pool[first:] = torch.cat([key, value])
    tensors = case.query, pool[: -len(key)], pool[len(key) :], case.lengths
    case.check(decode(*tensors, page_table=table + first, return_lse=True))


@pytest.mark.gpu
def test_the_gpu_says_what_it_cannot_run():
    with pytest.raises(ValueError, match=r"decode: the GPU back end .* from 1 to 576, got 584"):
        Case("cuda", dims=(584, 64)).run()
