"""`scaled_dot_product_attention` is torch's, and `use_for_sdpa` puts torch's on it."""

import logging
import math
import re

import pytest
import torch
from flash_reference import differentiate, normal
from operator_rules import (
    OperatorSpy,
    captured_after_warm_up,
    compiled_whole,
    torch_must_not_synchronise,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.flop_counter import FlopCounterMode

from torchkeel import _native
from torchkeel.attention import _sdpa_masks, use_for_sdpa
from torchkeel.attention import scaled_dot_product_attention as sdpa
from torchkeel.testing.tolerance import BASELINE_FACTOR, ULPS, distance, rms, share_of_tolerance


def plain(query, key, value, mask=None, is_causal=False, scale=None, enable_gqa=False):
    """Only the products are in the operands' dtype."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    scores = scores * (query.size(-1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0).to(value) @ value


def assert_accurate(tensors, function=sdpa, **options):
    """Checks the output, and the gradient of each of the tensors that requires one."""
    output = function(*tensors, **options)
    assert output.dtype == tensors[0].dtype
    grad_output, *grads = differentiate(output, [x for x in tensors if x.requires_grad])

    def reference(inputs):
        result = plain(*inputs, **options)
        leaves = [x for x in inputs if x.requires_grad]
        return result, *torch.autograd.grad(result, leaves, grad_output.to(result))

    doubles = [x.double() if x.is_floating_point() else x for x in tensors]
    results = zip((output, *grads), reference(tensors), reference(doubles), strict=True)
    for number, (actual, baseline, exact) in enumerate(results):
        # The ulps are those of a sum over the head dimension, as in the oracle.
        ulp = torch.finfo(output.dtype).eps + torch.finfo(torch.float32).eps * 8
        tolerance = BASELINE_FACTOR * distance(baseline, exact).max() + ULPS * ulp * rms(exact)
        share_of_tolerance(f"result {number}", actual, exact.detach(), tolerance.detach())


def operands(device, leading=((2, 4),) * 3, queries=33, keys=50):
    torch.manual_seed(0)
    rows = (queries, 64), (keys, 64), (keys, 32)
    return [normal(device, *a, *b, grad=True) for a, b in zip(leading, rows, strict=True)]


SHAPES = [  # The leading dimensions of the query, the key and the value, and whether they group.
    ([(2, 4), (2, 4), (2, 4)], False),
    ([(), (), ()], False),
    ([(3,), (3,), (3,)], False),
    ([(2, 3, 2), (2, 3, 2), (2, 3, 2)], False),
    ([(2, 4), (1, 4), (2, 1)], False),
    ([(2, 4), (2, 1), (2, 1)], False),
    ([(1, 1), (2, 4), (2, 4)], False),
    ([(4,), (), (2, 1)], False),
    ([(2, 1, 2), (3, 1), (1, 3, 2)], False),
    ([(2, 4), (2, 2), (2, 2)], True),
    ([(2, 6), (1, 2), (2, 3)], True),
    ([(4,), (2,), (2,)], True),
    ([(2, 2, 4), (2, 1, 2), (2, 1, 2)], True),
]


@pytest.mark.parametrize(("leading", "enable_gqa"), SHAPES)
def test_ranks_and_broadcasting_are_torchs(device, leading, enable_gqa):
    tensors = operands(device, leading)
    assert_accurate(tensors, is_causal=True, scale=0.2, enable_gqa=enable_gqa)
    with sdpa_kernel(SDPBackend.MATH):
        wanted = torch_sdpa(*tensors, enable_gqa=enable_gqa)
    assert sdpa(*tensors, enable_gqa=enable_gqa).shape == wanted.shape


@pytest.mark.parametrize("is_bool", [True, False])
@pytest.mark.parametrize(
    "shape", [(), (50,), (33, 1), (33, 50), (4, 1, 50), (2, 1, 33, 50), (2, 4, 33, 50)]
)
def test_masks_broadcast_and_float_ones_get_gradients(device, shape, is_bool):
    tensors = operands(device)
    mask = torch.rand(shape, device=device) > 0.3
    if not is_bool:
        mask = normal(device, *shape).masked_fill(~mask, -math.inf)
        mask.requires_grad_(shape[-1:] == (50,))  # The gradient of any other is zero.
    assert_accurate([*tensors, mask])


def test_masks_of_five_dimensions_and_with_causality(device):
    tensors = operands(device, [(2, 3, 2)] * 3)
    assert_accurate([*tensors, normal(device, 3, 1, 33, 50, grad=True)], is_causal=True)
    assert_accurate([*tensors, torch.rand(2, 1, 2, 33, 50, device=device) > 0.5], is_causal=True)


def test_each_element_of_an_expanded_mask_gets_its_own_gradient(device):
    mask = normal(device, 50).expand(2, 4, 33, 50)
    assert_accurate([*operands(device), mask])
    assert_accurate([*operands(device), mask.requires_grad_()])


def test_a_row_of_the_least_float_attends_evenly(device):
    query, key, value = (x.detach() for x in operands(device))
    mask = query.new_full((33, 50), torch.finfo(query.dtype).min)
    wanted = value.mean(2, keepdim=True).expand(-1, -1, 33, -1)
    torch.testing.assert_close(sdpa(query, key, value, mask), wanted, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("is_bool", [True, False])
def test_empty_tiles_are_not_read(device, is_bool, is_causal):
    """A NaN in a tile that is computed would spread, since zero times NaN is NaN."""
    tensors = operands(device, [(2, 1)] * 3, 300, 900)
    mask = torch.rand(2, 1, 300, 900, device=device) > 0.5
    mask[..., 256:768], mask[0, :, 128:256, :128], mask[1, :, 200:] = False, True, False
    if not is_bool:
        mask = normal(device, *mask.shape).masked_fill(~mask, -math.inf).requires_grad_()
    assert_accurate([*tensors, mask], is_causal=is_causal)
    query, key, value = (x.detach() for x in tensors)
    value[:, :, 400:600] = math.nan
    assert sdpa(query, key, value, mask, is_causal=is_causal).isfinite().all()


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.bfloat16, torch.float32])
def test_a_single_pair_changes_the_state_of_its_block(device, dtype):
    torch.manual_seed(0)
    kept = (torch.rand(3, 2, 3, 4) < 0.5).repeat_interleave(128, 2).repeat_interleave(128, 3)
    kept ^= torch.rand(kept.shape) < 4e-5
    mask = kept if dtype is torch.bool else torch.where(kept, math.nan, -math.inf).to(dtype)
    for part in mask.to(device), mask.to(device)[1:, :, :257, 1:].mT:
        found = _sdpa_masks._block_states(part, "bhqk")
        with FlopCounterMode(display=False):  # Under a mode, torch's operators find them.
            assert torch.equal(found, _sdpa_masks._block_states(part, "bhqk"))
        assert len(found.unique()) == (3 if dtype is torch.bool else 2)


def test_causal_biases_are_masks(device):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    ones = torch.ones(33, 50, dtype=torch.bool, device=device)
    for bias, mask in (causal_lower_right, ones.tril(17)), (causal_upper_left, ones.tril()):
        given = bias(33, 50)
        assert_accurate([*operands(device), mask], lambda q, k, v, _, x=given: sdpa(q, k, v, x))


def test_dropout_follows_the_seed_and_keeps_the_mean(device):
    query, key, _ = operands(device)
    ones, outputs = torch.ones_like(key), []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(sdpa(query, key, ones, None, 0.5).float())
    assert torch.equal(*outputs)
    assert outputs[0].std() > 0.1
    assert abs(outputs[0].mean() - 1) < 0.05


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_operands_give_zeros(device, batch, queries, keys):
    tensors = operands(device, [(batch,)] * 3, queries, keys)
    output = sdpa(*tensors, torch.ones(queries, keys, dtype=torch.bool, device=device))
    assert torch.equal(output, output.new_zeros(batch, queries, 32))


@pytest.mark.parametrize("is_bool", [True, False])
def test_compiles_whole_with_dynamic_lengths(device, is_bool):
    compiled = compiled_whole(sdpa, dynamic=True)
    for stance, queries, keys in ("default", 260, 300), ("fail_on_recompile", 270, 310):
        mask = normal(device, queries, keys, grad=not is_bool)
        tensors = [*operands(device, [(1, 2)] * 3, queries, keys), mask > 0 if is_bool else mask]
        with torch.compiler.set_stance(stance):
            assert_accurate(tensors, compiled)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_a_new_mask_and_new_lengths_compile_nothing():
    tensors = [x.detach() for x in operands("cuda", queries=300, keys=400)]
    mask = torch.zeros(300, 400, dtype=torch.bool, device="cuda")
    graph, output = captured_after_warm_up(lambda: sdpa(*tensors, mask))
    mask.bernoulli_(0.5)
    graph.replay()
    before = _native.jit_statistics()
    with torch_must_not_synchronise():
        wanted = sdpa(*tensors, mask)
        for keys in range(390, 399):
            sdpa(tensors[0], *[x[:, :, :keys] for x in tensors[1:]], mask[:, :keys].contiguous())
    assert torch.equal(output, wanted)
    assert _native.jit_statistics() == before


X = torch.zeros(2, 4, 6, 8)
MISTAKES = [
    ({"query": X[0, 0, 0]}, ValueError, "query must be [..., length, dimension]"),
    ({"key": None}, TypeError, "key must be a tensor"),
    ({"value": X.double()}, ValueError, "value must be float32, bfloat16 or float16"),
    ({"value": X.half()}, ValueError, "value"),
    ({"value": X[:, :, :5]}, ValueError, "value"),
    ({"key": X[:, :2], "value": X[:, :2]}, ValueError, "pass enable_gqa=True"),
    ({"key": X[:, :3], "enable_gqa": True}, ValueError, "must broadcast"),
    ({"attn_mask": X[..., :6].long()}, ValueError, "attn_mask must be bool, float32"),
    ({"attn_mask": X}, ValueError, "attn_mask must broadcast to [2, 4, 6, 6]"),
    ({"attn_mask": X[None, ..., :6]}, ValueError, "attn_mask must broadcast"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p must be in [0, 1]"),
]


@pytest.mark.parametrize(("change", "error", "message"), MISTAKES)
def test_a_mistake_gets_an_error_that_names_it(change, error, message):
    with pytest.raises(error, match=f"^scaled_dot_product_attention: .*{re.escape(message)}"):
        sdpa(**{"query": X, "key": X, "value": X} | change)


def runs_on_torchkeel(call):
    with OperatorSpy(lambda operator, *_: operator) as spy:
        call()
    return bool(spy.seen)


def test_the_switch_lasts_while_any_of_its_blocks_does(device):
    tensors = operands(device)
    with use_for_sdpa():
        inner = use_for_sdpa()
        inner.remove()
        inner.remove()
        assert runs_on_torchkeel(lambda: torch_sdpa(*tensors))
        assert_accurate([*tensors, normal(device, 33, 50, grad=True)], torch_sdpa, scale=0.3)
        with torch.inference_mode():
            assert torch.equal(torch_sdpa(*tensors, is_causal=True), sdpa(*tensors, is_causal=True))
        with torch.autocast(device, torch.float16):
            assert torch_sdpa(*tensors).dtype == torch.float16
    assert not runs_on_torchkeel(lambda: torch_sdpa(*tensors))


@pytest.mark.skipif(
    not hasattr(torch.nn.attention, "restore_flash_attention_impl"), reason="needs a newer torch"
)
def test_torchs_own_hook_is_the_same_switch():
    torch.nn.attention.activate_flash_attention_impl("torchkeel")
    try:
        assert runs_on_torchkeel(lambda: torch_sdpa(X, X, X))
    finally:
        torch.nn.attention.restore_flash_attention_impl()
    assert not runs_on_torchkeel(lambda: torch_sdpa(X, X, X))


def test_the_switch_reaches_torchs_own_layers(device):
    layer = torch.nn.TransformerDecoderLayer(64, 2, 8, 0.0, batch_first=True, device=device)
    x = normal(device, 2, 9, 64, dtype=torch.float32)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)
    wanted = layer(x, x, memory_key_padding_mask=padding)
    with use_for_sdpa():
        assert runs_on_torchkeel(lambda: layer(x, x))
        torch.testing.assert_close(layer(x, x, memory_key_padding_mask=padding), wanted)


def test_the_switch_reaches_compiled_code(device):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    def attend(*tensors):
        return torch_sdpa(*tensors)

    tensors = [*operands(device), normal(device, 33, 50, grad=True)]
    compiled_whole(attend, aot_autograd(fw_compiler=keep))(*tensors)
    with use_for_sdpa():
        assert_accurate(tensors, compiled_whole(attend, aot_autograd(fw_compiler=keep)))
    assert ["torchkeel" in code for code in graphs] == [False, True, True]


def test_the_switch_leaves_to_torch_what_it_does_not_serve_and_says_why(caplog):
    x = torch.randn(1, 2, 3, 8, requires_grad=True)
    nested = torch.nested.nested_tensor([x[0].detach()] * 2)
    wanted = torch_sdpa(x, x, x)
    with use_for_sdpa(), caplog.at_level(logging.INFO, "torchkeel.attention"):
        assert torch.autograd.gradcheck(lambda y: torch_sdpa(y, y, y), x.double())
        torch.testing.assert_close(torch.vmap(torch_sdpa)(x, x, x), wanted)
        torch.testing.assert_close(torch_sdpa(nested, nested, nested)[0], wanted[0])
        with sdpa_kernel(SDPBackend.MATH):
            (grad,) = torch.autograd.grad(torch_sdpa(x, x, x).sum(), x, create_graph=True)
            grad.sum().backward()
    assert "because the dtype is torch.float64" in caplog.text
