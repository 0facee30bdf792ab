"""A captured tensor that requires grad gets its gradient."""

import math

import pytest
import torch
import torch_settings
from autograd_reference import assert_matches, check, differentiate, fused
from operator_rules import compiled_whole
from reference import Shape, random_inputs
from torch.utils.checkpoint import checkpoint

from torchkeel.attention import TraceError, _tracer, create_block_mask, flex_attention
from torchkeel.testing.attention.workloads import causal

B, H, Q, K = 2, 4, 140, 150


def inputs_on(device, queries=Q, keys=K):
    return random_inputs(Shape(queries, keys, B, H, 2, head_dim=64), device, grad_lse=True)


def normal(shape, device, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def relative(table):
    return lambda s, b, h, q, k: s + table[h, q - k + K - 1]


def bucketed(table):
    buckets = (torch.arange(Q + K, device=table.device) * 7) % 32
    return lambda s, b, h, q, k: s + table[buckets[q - k + K], h]


def by_pair_of_types(table):
    types = torch.arange(K, device=table.device) % 5
    return lambda s, b, h, q, k: s + table[types[q], types[k]]


def sliced(table):
    part = table[1:, 3::2]
    return lambda s, b, h, q, k: s + part[h, k]


def transposed(table):
    by_query = table.T
    return lambda s, b, h, q, k: s + by_query[q, k]


def expanded(table):
    whole = table.expand(B, H, Q, K)
    return lambda s, b, h, q, k: s + whole[b, h, q, k]


def two_views(table):
    first, second = table[:Q], table[5:]
    return lambda s, b, h, q, k: s + first[q] * second[k]


def by_digits(table):
    return lambda s, b, h, q, k: s + table[h, q // 10, q % 10, k // 10, k % 10]


def soft_capped(caps, table):
    return lambda s, b, h, q, k: caps[h].exp() * torch.tanh((s + table[k]) / caps[h].exp())


def in_one_branch(table):
    return lambda s, b, h, q, k: torch.where((q % 2 == 0) & (table[k] > 0), s + table[k], s)


# The shapes of the parameters, and the score_mod that they make.
BIASES = {
    "scalar": ([()], lambda t: lambda s, b, h, q, k: s * t),
    "head": ([(H,)], lambda t: lambda s, b, h, q, k: s - t[h] * (q - k) / 64),
    "query": ([(B, Q)], lambda t: lambda s, b, h, q, k: s + t[b, q]),
    "key": ([(H, K)], lambda t: lambda s, b, h, q, k: s + t[h, k]),
    "distance": ([(H, Q + K - 1)], relative),
    "negative index": ([(Q + K,)], lambda t: lambda s, b, h, q, k: s + t[q - k]),
    "dense": ([(B, H, Q, K)], lambda t: lambda s, b, h, q, k: s + t[b, h, q, k]),
    "rank 5": ([(H, 14, 10, 15, 10)], by_digits),
    "bucketed": ([(32, H)], bucketed),
    "pair of types": ([(5, 5)], by_pair_of_types),
    "sliced": ([(H + 1, 2 * K + 3)], sliced),
    "transposed": ([(K, Q)], transposed),
    "expanded": ([(H, 1, K)], expanded),
    "used twice": ([(K,)], lambda t: lambda s, b, h, q, k: s + t[q] * t[k] + t[k]),
    "two views": ([(K + 5,)], two_views),
    "partly detached": ([(K,)], lambda t: lambda s, b, h, q, k: s + t[k].detach() * t[k]),
    "inside a soft cap": ([(H,), (K,)], soft_capped),
    "in one branch": ([(K,)], in_one_branch),
    "low rank": ([(Q, 3), (K, 3)], lambda u, v: lambda s, b, h, q, k: s + (u[q] * v[k]).sum(-1)),
}


@pytest.mark.parametrize("name", BIASES)
def test_gradient_of_a_learned_bias_is_accurate(device, name):
    shapes, make_score_mod = BIASES[name]
    parameters = [normal(shape, device) for shape in shapes]
    check(inputs_on(device), make_score_mod, parameters, mask_mod=causal)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_gradient_has_the_dtype_of_its_capture(device, dtype):
    inputs, table = inputs_on(device), normal((H, Q + K - 1), device, dtype)
    results = differentiate(fused(relative), inputs, [table])
    assert results[-1].dtype == dtype
    assert_matches(results, inputs, relative, [table])


@pytest.mark.parametrize(("queries", "keys"), [(1, 2), (1, 129), (65, 3), (129, 127)])
def test_padding_of_the_last_tiles_adds_nothing(device, queries, keys):
    def biases(by_query, by_key, by_distance):
        return lambda s, b, h, q, k: s * by_query[q] + by_key[k] + by_distance[q - k + keys - 1]

    parameters = [normal(size, device) for size in (queries, keys, queries + keys - 1)]
    check(inputs_on(device, queries, keys), biases, parameters)


def test_an_index_outside_the_capture_that_is_discarded_trains_nothing(device):
    inputs, table = inputs_on(device), normal(20, device)

    def bias(index):
        return lambda t: lambda s, b, h, q, k: s + torch.where(k < 20, t[index(k)], 0)

    results = differentiate(fused(bias(lambda k: k)), inputs, [table])
    assert_matches(results, inputs, bias(lambda k: k.clamp(max=19)), [table])


def test_minus_infinity_in_a_bias_gets_a_zero_gradient(device):
    bias = normal((B, H, Q, K), device)
    bias[:, :, 3], bias[..., 7] = -math.inf, -math.inf
    inputs, dense = inputs_on(device), BIASES["dense"][1]
    results = differentiate(fused(dense), inputs, [bias])
    assert_matches(results, inputs, dense, [bias])
    assert not results[-1][bias.isneginf()].any()


def test_slope_may_be_nan_where_masked(device):
    def bias(absolute):
        return lambda t: lambda s, b, h, q, k: s + t[h] * absolute(q - k).sqrt() / 8

    inputs, table = inputs_on(device), normal(H, device)
    mask = create_block_mask(causal, None, None, Q, K, device)
    results = differentiate(fused(bias(lambda x: x), block_mask=mask), inputs, [table])
    assert_matches(results, inputs, bias(abs), [table], causal)


def test_only_a_capture_need_require_grad(device):
    inputs, table = inputs_on(device), normal((H, Q + K - 1), device).requires_grad_()
    torch.autograd.backward(fused(relative)(*inputs[:3], table), inputs[3:])
    others = differentiate(fused(relative), inputs, [table])[:-1]
    assert_matches([*others, table.grad], inputs, relative, [table])


def test_a_scalar_on_the_cpu_gets_its_gradient_there(device):
    inputs, gain = inputs_on(device), normal((), "cpu")
    *others, gradient = differentiate(fused(BIASES["scalar"][1]), inputs, [gain])
    assert gradient.is_cpu
    assert_matches([*others, gradient.to(device)], inputs, BIASES["scalar"][1], [gain.to(device)])


def test_no_pairs_give_a_zero_gradient(device):
    table = normal((H, Q + K - 1), device)
    for queries, keys in (0, 5), (5, 0):
        gradient = differentiate(fused(relative), inputs_on(device, queries, keys), [table])[-1]
        assert torch.equal(gradient, torch.zeros_like(table))


def test_a_capture_may_have_more_than_two_to_the_31_between_its_elements(device):
    inputs, table = inputs_on(device), normal((H, Q + K - 1), device, torch.bfloat16)
    stride = 2**31 // (H - 1) + 1
    spread = table.new_empty(stride * (H - 1) + Q + K).as_strided(table.shape, (stride, 1))
    check(inputs, relative, [spread.copy_(table)])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["scalar", "distance"])
def test_threads_that_add_to_one_element_lose_nothing(device, name, threads):
    (shape,), make_score_mod = BIASES[name]
    with torch_settings.threads(threads):
        check(inputs_on(device), make_score_mod, [normal(shape, device)])


def checkpointed(attend):
    return lambda *tensors: checkpoint(attend, *tensors, use_reentrant=False)


@pytest.mark.parametrize("wrap", [checkpointed, compiled_whole])
def test_checkpointing_and_torch_compile_keep_the_gradient(device, wrap):
    inputs, table = inputs_on(device), normal((32, H), device, torch.bfloat16)
    results = differentiate(wrap(fused(bucketed)), inputs, [table])
    assert_matches(results, inputs, bucketed, [table])


def test_torch_compile_sees_that_only_a_capture_requires_grad(device):
    def requires_grad(x, table):
        return flex_attention(x, x, x, relative(table)).requires_grad

    x, table = inputs_on(device).query, normal((H, Q + K - 1), device)
    assert not compiled_whole(requires_grad)(x, table)
    assert compiled_whole(requires_grad)(x, table.requires_grad_())


def test_passes_opcheck(device):
    # One pair adds to each element, so that the order of the GPU's additions cannot vary.
    query, key, value, grad_output, grad_lse = inputs_on(device, 20, 30)
    bias, gains = normal((B, H, 20, 30), device).requires_grad_(), normal(H, device)
    mods = _tracer.Mods(lambda s, b, h, q, k: s * gains[h] + bias[b, h, q, k])
    program, captures = _tracer.trace(mods, query.device)
    rest = query, key, value, 0.125, None, 0, 0
    operators = torch.ops.torchkeel
    torch.library.opcheck(operators.flex_attention.default, (program, captures, *rest))

    inputs = program, [capture.detach() for capture in captures], *rest
    arguments = *inputs, *operators.flex_attention(*inputs), grad_output, grad_lse, None, 0.0, [1]
    torch.library.opcheck(operators.flex_attention_backward.default, arguments)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def test_a_custom_gradient_for_a_capture_is_refused(device):
    x, table = inputs_on(device).query, normal(Q, device).requires_grad_()
    for read in lambda k: Halved.apply(table[k]), torch.no_grad()(lambda k: table[k]):
        with pytest.raises(TraceError, match=r"\(140,\) that requires grad cannot pass through"):
            flex_attention(x, x, x, lambda s, b, h, q, k, read=read: s + read(k))
