"""Float8 keys and values give what their dequantized values would."""

import math

import pytest
import torch
from decode_reference import LENGTHS, Case
from faults import results_despite_fault
from layouts import every_other_element
from operator_rules import captured_after_warm_up

from torchkeel.attention import AuxRequest, PagedCache, decode, flex_attention, mods, varlen_attn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def window(b, h, q, k):
    return (q - k < 70) | (k < 4)


def alibi(score, b, h, q, k):
    return score - (q - k) * torch.exp2(-(h + 1.0))


class Float8Case(Case):
    """Its keys and values are exactly its codes times scales that differ for each head."""

    def __init__(self, device, *arguments, format=E4M3, **options):
        super().__init__(device, *arguments, **options)
        heads = torch.arange(self.key.size(1), device=device)
        self.scales = {"key_scale": 2.0 ** (heads - 5), "value_scale": -(2.0 ** (-heads))}
        self.codes = []
        for cache, scale in zip((self.key, self.value), self.scales.values(), strict=True):
            self.codes.append((cache / scale.view(-1, 1, 1)).to(format))
            cache.copy_(self.codes[-1].float() * scale.view(-1, 1, 1))

    def decode(self, *arguments, **options):
        options = self.scales | {"return_lse": True} | options
        return decode(self.query, *self.codes, self.lengths, *arguments, **options)

    def pools(self, page_size):
        *pools, table = self.paged(page_size)
        scales = [scale.view(-1, 1, 1) for scale in self.scales.values()]
        return *[(x / s).to(self.codes[0].dtype) for x, s in zip(pools, scales, strict=True)], table

    def prefill(self, page_size):
        """Without pages, each sequence has the room of a row of the cache."""
        batch, _, queries, _ = self.query.shape
        starts = torch.arange(batch + 1, device=self.query.device)
        *cache, table = self.pools(page_size) if page_size else (*self.codes, None)
        cache = [x.transpose(1, 2) if page_size else x.transpose(1, 2).flatten(0, 1) for x in cache]
        output, lse = varlen_attn(
            *(self.query.transpose(1, 2).flatten(0, 1), *cache),
            *(starts * queries, starts * self.key.size(2)),
            return_aux=AuxRequest(lse=True),
            window_size=(-1, 0),
            enable_gqa=True,
            seqused_k=self.lengths,
            block_table=table,
            **self.scales,
        )
        by_sequence = output.unflatten(0, (batch, -1)), lse.T.unflatten(0, (batch, -1))
        return [x.transpose(1, 2) for x in by_sequence]


@pytest.mark.parametrize(
    ("queries", "heads", "dims", "dtype", "format"),
    [
        (1, (8, 2), (128, 128), torch.bfloat16, E4M3),
        (2, (2, 2), (64, 64), torch.float16, E4M3),
        (3, (7, 1), (192, 48), torch.bfloat16, E5M2),
        (1, (4, 2), (512, 512), torch.bfloat16, E4M3),
        (3, (6, 2), (72, 33), torch.bfloat16, E4M3),
        (2, (6, 2), (64, 64), torch.float32, E5M2),
    ],
)
def test_decoding_is_accurate(device, queries, heads, dims, dtype, format):
    case = Float8Case(device, LENGTHS, queries, heads, dims, dtype, format=format)
    for splits in 0, 1, 3:
        case.check(case.decode(splits=splits))


@pytest.mark.sanitizer
def test_decoding_takes_pages_and_modifications(device):
    case = Float8Case(device, [900, 130, 2], queries=3, dims=(128, 64), dtype=torch.bfloat16)
    *case.codes, table = case.pools(7)
    case.check(case.decode(alibi, mask_mod=window, page_table=table), alibi, window)


def test_queries_may_lie_far_outside_the_range_of_float16(device):
    case = Float8Case(device, dims=(128, 128), dtype=torch.bfloat16)
    wanted = case.decode(scale=0.125)
    for factor in 2.0**40, 2.0**-40:
        query = case.query * factor
        found = decode(query, *case.codes, case.lengths, scale=0.125 / factor, **case.scales)
        assert torch.equal(found, wanted[0])


@pytest.mark.parametrize(
    ("queries", "page_size", "dims", "dtype", "format"),
    [
        pytest.param(150, 16, (128, 128), torch.bfloat16, E4M3, marks=pytest.mark.sanitizer),
        (150, None, (64, 64), torch.float16, E5M2),
        (2, 16, (128, 128), torch.bfloat16, E4M3),
        (70, 5, (192, 72), torch.bfloat16, E4M3),
        (70, 64, (512, 512), torch.bfloat16, E4M3),
        (70, 16, (40, 64), torch.float32, E4M3),
    ],
)
def test_prefill_is_accurate(device, queries, page_size, dims, dtype, format):
    case = Float8Case(device, [400, 1, 165, 0], queries, (4, 2), dims, dtype, format=format)
    case.check(case.prefill(page_size))


def test_a_scale_may_take_any_of_its_forms_and_the_cache_any_strides(device):
    case = Float8Case(device, heads=(2, 2))
    quarter = torch.tensor(0.25, device=device)
    wanted = case.decode(key_scale=0.25, value_scale=None)
    for scale in quarter, quarter.repeat(4)[::2], quarter.expand(4, 2):
        torch.testing.assert_close(
            case.decode(key_scale=scale, value_scale=1), wanted, rtol=0, atol=0
        )
    by_sequence = torch.arange(1.0, 5, device=device).exp2().view(4, 1)
    found = case.decode(key_scale=0.25, value_scale=by_sequence.expand(4, 2))
    assert torch.equal(found[0], wanted[0] * by_sequence.view(4, 1, 1, 1))
    case.codes = [every_other_element(x.view(torch.uint8)).view(E4M3) for x in case.codes]
    case.check(case.decode())


def test_wrong_scales_and_dtypes_are_refused(device):
    case = Float8Case(device)
    ones = torch.ones(3, device=device)
    for error, message, scale in [
        (ValueError, r"have shape \[\], \[2\] or \[4, 2\], got \[3\]", ones),
        (ValueError, "float32", ones[:2].double()),
        (ValueError, "positive and finite, got 0", 0),
        (NotImplementedError, "no gradients", ones[:2].clone().requires_grad_()),
        (TypeError, "a number or a tensor", "1"),
    ]:
        with pytest.raises(error, match=f"decode: .*{message}"):
            case.decode(key_scale=scale)
    with pytest.raises(ValueError, match="value_scale belongs to float8"):
        case.run(value_scale=2)
    with pytest.raises(ValueError, match="value must have"):
        decode(case.query, case.codes[0], case.value, case.lengths)
    with pytest.raises(ValueError, match="key must be float32"):
        flex_attention(case.query, *case.codes, enable_gqa=True)
    case.query.requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradients"):
        case.prefill(None)


def cache_for(device, dtype=E4M3, **scales):
    cache = PagedCache(
        batch=2,
        max_length=64,
        pages=8,
        key_heads=2,
        head_dim=32,
        dtype=dtype,
        device=device,
        **scales,
    )
    for sequence in range(2):
        cache.reserve(sequence, 64)
    return cache


def stored(cache, pool, length):
    return pool.float()[cache.page_table.long()].transpose(1, 2).flatten(2, 3)[:, :, :length]


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_append_rounds_as_torch_does(device, format, dtype):
    generator = torch.Generator().manual_seed(0)
    magnitudes = 2 ** (torch.rand(2, 2, 50, 32, generator=generator) * 24 - 20)
    key = (magnitudes * torch.randn(magnitudes.shape, generator=generator).sign()).to(dtype)
    key[0, 0, 0, :2] = torch.tensor([math.nan, 0])
    key_scale = torch.tensor([0.05, 0.5])
    cache = cache_for(device, format, key_scale=key_scale.to(device), value_scale=0.25)
    cache.append(key.to(device), key.flip(2).to(device))
    wanted = (key / key_scale.view(2, 1, 1)).to(format), (key.flip(2).float() * 4).to(format)
    cache.append(*(x[:, :, :3].to(device) for x in wanted))
    assert cache.lengths.tolist() == [53, 53]
    for pool, codes in zip((cache.key, cache.value), wanted, strict=True):
        codes = torch.cat([codes.float(), codes.float()[:, :, :3]], 2)
        torch.testing.assert_close(
            stored(cache, pool, 53).cpu(), codes, rtol=0, atol=0, equal_nan=True
        )


def test_a_value_too_large_for_its_scale_is_an_error_and_is_not_appended(device):
    cache, new = cache_for(device, value_scale=0.5), torch.full((1, 2, 3, 32), 224.0, device=device)
    cache.append(new, new, 1)
    new[0, 1, 2, 7] = -300
    results_despite_fault(device, "at most 448 .* got 600", lambda: cache.append(new, new, 1))
    assert cache.lengths.tolist() == [0, 3]


def step(cache, query, new):
    cache.append(new, new)
    tensors = cache.key, cache.value, cache.lengths
    scales = {"key_scale": cache.key_scale, "value_scale": cache.value_scale}
    return decode(query, *tensors, mods.soft_cap(30), page_table=cache.page_table, **scales)


def test_a_step_compiles_and_is_near_that_of_a_wide_cache(device):
    generator = torch.Generator().manual_seed(0)
    query, new = (torch.randn(2, 2, n, 32, generator=generator).to(device) for n in (1, 40))
    found, compiled = (
        run(cache_for(device, key_scale=0.02, value_scale=0.01), query, new)
        for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager"))
    )
    assert torch.equal(found, compiled)
    wanted = step(cache_for(device, torch.float32), query, new)
    assert 0 < (found - wanted).norm() / wanted.norm() < 0.06


def test_prefill_compiles(device):
    case = Float8Case(device, queries=20)
    compiled = torch.compile(case.prefill, fullgraph=True, backend="aot_eager")
    case.check(compiled(None))


@pytest.mark.gpu
def test_a_replayed_graph_reads_the_new_scales():
    case = Float8Case("cuda")
    graph, (output, _) = captured_after_warm_up(case.decode)
    wanted = case.decode()[0]
    case.scales["value_scale"] *= 2
    graph.replay()
    assert torch.equal(output, wanted * 2)
