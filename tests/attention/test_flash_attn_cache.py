"""`flash_attn_with_kvcache` appends, rotates and attends as flash-attn's documentation says."""

import math
import re

import pytest
import torch
from faults import results_despite_fault
from flash_reference import (
    DIM,
    KEY_HEADS,
    check_sequence,
    from_pages,
    integers,
    normal,
    on_device,
    operands,
    plainly_rotated,
    rotary_tables,
    slices,
)
from operator_rules import captured_after_warm_up, compiled_whole, torch_must_not_synchronise

import torchkeel
from torchkeel.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache, hopper

CAPACITY = 160
LAYOUTS = {
    "rows": {},
    "chosen_rows": {"cache_batch_idx": [3, 0, 2]},
    "left_padded": {"cache_leftpad": [7, 0, 1]},
    "chosen_and_padded": {"cache_batch_idx": [3, 0, 2], "cache_leftpad": [7, 0, 1]},
    "pages": {"block_table": torch.arange(60).flip(0).view(20, 3).T[:, :10].tolist()},
}
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "causal_window": {"causal": True, "window_size": (20, 0), "softmax_scale": 0.2},
    "window": {"window_size": (20, 1)},
    "capped_alibi": {"alibi_slopes": [0.3, 0.02, 0.1, 0.0], "softcap": 1.5},
    "chunks": {"attention_chunk": 16, "causal": True},
    "sinks": {"s_aux": [2.0, -1.0, 0.5, 4.0], "causal": True},
    "mods": {
        "score_mod": lambda score, b, h, q, k: score + 0.01 * q * (k % 2),
        "mask_mod": lambda b, h, q, k: (q + k + b) % 3 != 0,
        "causal": True,
    },
}


class Cache:
    """Three sequences. All that lies outside them is NaN."""

    def __init__(self, device, lengths, layout):
        self.layout = on_device(layout, device)
        self.lengths = integers(device, *lengths)
        rows = (60, 16) if "block_table" in layout else (4, CAPACITY)
        self.k, self.v = normal(device, 2, *rows, KEY_HEADS, DIM) * math.nan
        for b, length in enumerate(lengths):
            slots = self.slots(b, length)
            for pool in self.k, self.v:
                pool.flatten(0, 1)[slots] = normal(device, len(slots), KEY_HEADS, DIM)

    def slots(self, b, end):
        places = torch.arange(self.k.size(0) * self.k.size(1), device=self.k.device)
        places = places.view(self.k.shape[:2])
        if "block_table" in self.layout:
            return from_pages(places, self.layout["block_table"][b], end)
        row = self.layout.get("cache_batch_idx", range(3))[b]
        return places[row, self.layout.get("cache_leftpad", [0] * 3)[b] : end]

    def held(self, b, added=0):
        slots = self.slots(b, int(self.lengths[b]) + added)
        return [pool.flatten(0, 1)[slots] for pool in (self.k, self.v)]

    def attend(self, q, *new, **options):
        return flash_attn_with_kvcache(
            q, self.k, self.v, *new, cache_seqlens=self.lengths, **self.layout, **options
        )


@pytest.mark.parametrize("queries", [1, 5, 20])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_see_positions_in_the_cache(device, options, queries):
    options = on_device(options, device)
    q = operands(device, (3, queries), (0,))[0]
    cache = Cache(device, [150, 0, 3], {})
    output, lse = cache.attend(q, return_softmax_lse=True, **options)
    assert output.is_contiguous()
    for b in range(3):
        check_sequence(options, b, q[b], *cache.held(b), output[b], lse[b], in_cache=True)


@pytest.mark.parametrize(("queries", "added"), [(1, 1), (4, 2), (20, 20)])
@pytest.mark.parametrize(("causal", "interleaved"), [(True, False), (False, True)])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_new_tokens_are_rotated_and_appended(device, layout, causal, interleaved, queries, added):
    q, k, v = operands(device, (3, queries), (3, added))
    cache, lengths = Cache(device, [135, 0, 3], layout), [135, 0, 3]
    before, tables = [cache.held(b) for b in range(3)], rotary_tables(device, CAPACITY, 48)
    filled = cache.k.isfinite().sum()
    output = cache.attend(q, k, v, *tables, causal=causal, rotary_interleaved=interleaved)

    assert cache.lengths.tolist() == lengths
    assert cache.k.isfinite().sum() == filled + k.numel()
    for b, length in enumerate(lengths):
        keys, values = cache.held(b, added)
        new_keys = plainly_rotated(k[b], *tables, length + torch.arange(added), interleaved)
        torch.testing.assert_close(keys, torch.cat([before[b][0], new_keys]))
        assert torch.equal(values, torch.cat([before[b][1], v[b]]))
        query = plainly_rotated(q[b], *tables, length + causal * torch.arange(queries), interleaved)
        check_sequence({"causal": causal}, b, query, keys, values, output[b])


def test_packed_queries_and_new_tokens_with_positions_of_their_own(device):
    q, k, v = operands(device, (30,), (30,))
    cache, tables = Cache(device, [100, 0, 3], LAYOUTS["pages"]), rotary_tables(device, 99, DIM)
    starts, positions = integers(device, 0, 1, 21, 28), integers(device, 50, 7, 0)
    output, lse = hopper.flash_attn_with_kvcache(
        *(q, cache.k, cache.v, k, v, None, *tables, cache.lengths, None, None),
        *(cache.layout["block_table"], starts, starts, 20, positions),
        causal=True,
        scheduler_metadata=hopper.get_scheduler_metadata(3, 20, 160, 4, 2, DIM, cache.lengths),
        return_softmax_lse=True,
    )
    assert (output[28:] == 0).all()
    for b, rows in enumerate(slices(starts)):
        at = int(positions[b]) + torch.arange(len(q[rows]))
        query, key = (plainly_rotated(x[rows], *tables, at, True) for x in (q, k))
        keys, values = cache.held(b, len(at))
        torch.testing.assert_close(keys[-len(at) :], key)
        check_sequence({"causal": True}, b, query, keys, values, output[rows], lse[:, rows])


@pytest.mark.parametrize("length", [None, 9])
def test_one_length_serves_the_batch(device, length):
    q, k, v = operands(device, (2, 1), (2, 30))
    output = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, num_splits=2)
    for b in range(2):
        check_sequence({}, b, q[b], k[b, :length], v[b, :length], output[b])


FLOAT8 = torch.float8_e4m3fn


def powers_of_two(device, *exponents):
    """For each sequence and key head."""
    return 2.0 ** torch.tensor(exponents, device=device).view(3, KEY_HEADS)


@pytest.mark.parametrize("is_all_float8", [False, True])
@pytest.mark.parametrize("tokens", [1, 12])
def test_a_float8_cache_is_written_and_read_with_its_scales(device, tokens, is_all_float8):
    cache = Cache(device, [135, 0, 3], LAYOUTS["pages"])
    cache.k, cache.v = cache.k.to(FLOAT8), cache.v.to(FLOAT8)
    codes = [x.to(FLOAT8) for x in operands(device, (3, tokens), (3, tokens))]
    scales = {"k_descale": powers_of_two(device, 0, -1, 1, 0, -2, 1)}
    scales["v_descale"] = powers_of_two(device, 1, 2, 0, -1, 3, 0)
    factors = [x[:, None, :, None] for x in scales.values()]
    q, *new = (
        codes[0].bfloat16(),
        *[(x.float() * f).bfloat16() for x, f in zip(codes[1:], factors, strict=True)],
    )
    if is_all_float8:
        halved = torch.full((3, KEY_HEADS), 0.5, device=device)
        output, q = cache.attend(*codes, causal=True, q_descale=halved, **scales), q / 2
    else:
        output = cache.attend(q, *new, causal=True, **scales)
    assert output.dtype == torch.bfloat16

    starts = torch.arange(4, device=device) * tokens
    pages = {"seqused_k": cache.lengths + tokens, "block_table": cache.layout["block_table"]}
    packed = flash_attn_varlen_func(
        q.flatten(0, 1),
        cache.k,
        cache.v,
        starts,
        causal=True,
        seqused_q=starts.diff(),
        **pages,
        **scales,
    )
    cache.k, cache.v = cache.k.bfloat16(), cache.v.bfloat16()
    for b in range(3):
        held = [(x * f[b]).bfloat16() for x, f in zip(cache.held(b, tokens), factors, strict=True)]
        assert all(torch.equal(x[-tokens:], y[b]) for x, y in zip(held, new, strict=True))
        for result in output, packed.view(output.shape):
            check_sequence({"causal": True}, b, q[b], *held, result[b])


@pytest.mark.parametrize("is_one_tensor", [False, True])
def test_qv_reads_a_latent_cache(device, is_one_tensor):
    latent, query = normal(device, 2, 150, 1, 576), normal(device, 2, 1, 16, 576)
    v, k = [x if is_one_tensor else x.clone() for x in latent.split([512, 64], -1)]
    qv, q = query.split([512, 64], -1)
    lengths = integers(device, 150, 9)
    output = hopper.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=lengths)
    for b, length in enumerate(lengths):
        check_sequence({}, b, query[b], latent[b, :length], v[b, :length], output[b])


def step(cache, *arguments):
    return cache.attend(*arguments, causal=True, window_size=(20, 0))


def twin_caches(device, layout):
    caches = []
    for _ in range(2):
        torch.manual_seed(0)
        caches.append(Cache(device, [100, 0, 3], LAYOUTS[layout]))
    return caches


@pytest.mark.parametrize(("layout", "tokens"), [("pages", 1), ("chosen_and_padded", 12)])
def test_compiles_whole_and_writes_the_cache(device, layout, tokens):
    arguments = *operands(device, (3, tokens), (3, tokens)), *rotary_tables(device, CAPACITY, 32)
    ours, eager = twin_caches(device, layout)
    assert torch.equal(compiled_whole(step)(ours, *arguments), step(eager, *arguments))
    torch.testing.assert_close([ours.k, ours.v], [eager.k, eager.v], rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 12])
@pytest.mark.parametrize("layout", ["rows", "pages", "chosen_and_padded"])
def test_one_cuda_graph_serves_every_step(layout, tokens):
    arguments = *operands("cuda", (3, tokens), (3, tokens)), *rotary_tables("cuda", CAPACITY, 32)
    ours, eager = twin_caches("cuda", layout)
    graph, output = captured_after_warm_up(lambda: step(ours, *arguments))
    for _ in range(3):
        graph.replay()
        with torch_must_not_synchronise():
            wanted = step(eager, *arguments)
        assert torch.equal(output, wanted)
        ours.lengths += tokens
        eager.lengths += tokens


@pytest.mark.parametrize("layout", ["rows", "pages"])
def test_a_full_sequence_is_an_error_and_keeps_its_keys(device, layout):
    cache = Cache(device, [CAPACITY, 0, 3], LAYOUTS[layout])
    arguments, before = operands(device, (3, 1), (3, 1)), cache.held(0)

    def attend_and_wait():
        cache.attend(*arguments)
        torchkeel.check()

    with pytest.raises(ValueError, match="sequence"):
        attend_and_wait()
    assert all(map(torch.equal, cache.held(0), before))


@pytest.mark.parametrize(
    ("lengths", "leftpad"), [([161, 0, 3], [7, 0, 1]), ([9, 0, 3], [-1, 0, 1])]
)
def test_a_left_padded_sequence_stays_in_its_row(device, lengths, leftpad):
    q, k, v = operands(device, (3, 1), (3, CAPACITY))
    bounds = {"cache_seqlens": lengths, "cache_leftpad": leftpad}
    bounds = on_device(bounds, device)
    results_despite_fault(device, "page", lambda: flash_attn_with_kvcache(q, k, v, **bounds))


def test_a_row_of_minus_one_has_no_keys_also_with_left_padding(device):
    q, k, v = operands(device, (2, 1), (2, CAPACITY))
    rows = {"cache_seqlens": [9, 9], "cache_leftpad": [2, 2], "cache_batch_idx": [-1, 0]}
    output = flash_attn_with_kvcache(q, k, v, **on_device(rows, device))
    assert not output[0].any()
    check_sequence({}, 1, q[1], k[0, 2:9], v[0, 2:9], output[1])


def test_a_cache_serves_in_grad_mode_and_refuses_the_backward_pass(device):
    cache = Cache(device, [100, 1, 3], LAYOUTS["pages"])
    q, k, v = operands(device, (3, 1), (3, 1), grad=True)
    pages = {"seqused_k": cache.lengths + 1, "block_table": cache.layout["block_table"]}
    for output in (
        cache.attend(q.detach(), k, v),
        flash_attn_varlen_func(q[:, 0], cache.k, cache.v, integers(device, 0, 1, 2, 3), **pages),
    ):
        check_sequence({}, 0, q[0], *cache.held(0, 1), output.view(q.shape)[0])
        with pytest.raises(NotImplementedError, match="no gradients through a cache"):
            output.sum().backward()
    assert not cache.k.requires_grad


X, COS = torch.ones(2, 1, 2, 8), torch.ones(4, 2)
TABLE = torch.zeros(2, 1, dtype=torch.int32)
MISTAKES = [
    ({"v": None}, TypeError, "v must be a tensor"),
    ({"k": X[:, :, :1]}, ValueError, "k must be [2, 1, 2, 8]"),
    ({"k": X.half()}, ValueError, "k must be torch.float32, like the cache"),
    ({"q": X[..., :4]}, ValueError, "q must have a multiple of 2 heads of dimension 8"),
    ({"q": X.half()}, ValueError, "must have one dtype"),
    ({"k": None, "v": None, "cache_seqlens": TABLE}, ValueError, "cache_seqlens must be [2]"),
    ({"k": None, "v": None, "cache_seqlens": TABLE[:, 0], "v_cache": None}, TypeError, "v_cache"),
    ({"q": X[:1]}, ValueError, "must be [1"),
    ({"q": X.to("meta")}, ValueError, "must be on the query's device"),
    ({"k_cache": X[:1], "v_cache": X[:1]}, ValueError, "a row for each of 2 sequences"),
    ({"softmax_scale": "1"}, TypeError, "scale must be a number"),
    ({"block_table": TABLE.float()}, ValueError, "block_table must be int32 or int64"),
    ({"qv": X[:1]}, ValueError, "qv must be [2, 1, 2, 8]"),
    ({"cache_seqlens": None}, ValueError, "needs cache_seqlens"),
    ({"cache_seqlens": 7}, ValueError, "cache_seqlens must be at most 6, got 7"),
    ({"cache_seqlens": torch.ones(2)}, ValueError, "cache_seqlens must be int32 or int64"),
    ({"block_table": TABLE[:1]}, ValueError, "block_table must be [2, pages of a sequence]"),
    ({"block_table": TABLE, "page_table": TABLE}, ValueError, "got both"),
    ({"block_table": TABLE, "cache_batch_idx": TABLE[:, 0]}, ValueError, "takes neither"),
    ({"rotary_cos": COS}, TypeError, "sin must be a tensor"),
    ({"rotary_cos": COS, "rotary_sin": COS, "k": None, "v": None}, ValueError, "need new keys"),
]


@pytest.mark.parametrize("lengths", [4, torch.tensor([4, 4]), torch.tensor([4, 4]).int()])
@pytest.mark.parametrize(("change", "error", "message"), MISTAKES)
def test_a_mistake_is_named_and_leaves_the_cache_alone(change, error, message, lengths):
    cache = torch.zeros(2, 2, 6, 2, 8)
    arguments = {"q": X, "k_cache": cache[0], "v_cache": cache[1], "k": X, "v": X}
    with pytest.raises(error, match=f"^flash_attn_with_kvcache: .*{re.escape(message)}"):
        flash_attn_with_kvcache(**arguments | {"cache_seqlens": lengths} | change)
    assert not cache.any()


def test_a_position_outside_the_rotary_tables_leaves_the_cache_alone():
    cache = torch.zeros(2, 2, 6, 2, 8)
    with pytest.raises(ValueError, match="within the 4 rows of cos and sin, got 4"):
        flash_attn_with_kvcache(X, *cache, X, X, COS, COS, 4)
    assert not cache.any()
