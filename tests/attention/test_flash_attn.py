"""flash-attn's dense and packed functions give what its documentation says."""

import inspect
import math
import re

import pytest
import torch
from dropout_reference import next_mask
from flash_reference import (
    DIM,
    HEADS,
    check_batch,
    check_packed,
    differentiate,
    integers,
    normal,
    on_device,
    operands,
    slices,
)
from operator_rules import (
    assert_repeats_exactly,
    captured_after_warm_up,
    compiled_whole,
    torch_must_not_synchronise,
)

from torchkeel import _native, flash_attn
from torchkeel.flash_attn import flash_attn_func, flash_attn_varlen_func, hopper

SLOPES = [0.3, 0.02, 0.1, 0.0]
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.2},
    "left": {"window_size": (20, -1)},
    "right": {"window_size": (-1, 3)},
    "window": {"window_size": (17, 5)},
    "causal_window": {"window_size": (17, 5), "causal": True},
    "alibi": {"alibi_slopes": SLOPES},
    "capped_alibi": {
        "alibi_slopes": [SLOPES, SLOPES[::-1], SLOPES],
        "softcap": 1.5,
        "causal": True,
    },
    "chunks": {"attention_chunk": 16, "causal": True},
    "sinks": {"s_aux": [2.0, -1.0, 0.5, 4.0], "causal": True},
    "mods": {
        "softcap": 2.0,
        "causal": True,
        "score_mod": lambda score, b, h, q, k: score * (b + 1) + 0.01 * q,
        "mask_mod": lambda b, h, q, k: (q + k + b + h) % 3 != 0,
    },
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


@each_option
def test_dense_options_align_the_last_query_with_the_last_key(device, options):
    options = on_device(options, device)
    for queries, keys in (70, 70), (33, 150), (50, 19), (1, 140):
        q, k, v = leaves = operands(device, (3, queries), (3, keys), grad=True)
        output, lse, probabilities = flash_attn_func(*leaves, return_attn_probs=True, **options)
        assert output.is_contiguous()
        assert probabilities.numel() == 0
        check_batch(options, q, k, v, output, lse, differentiate(output, leaves))


@each_option
def test_packed_options_hold_within_each_sequence(device, options):
    options = on_device(options, device)
    starts = integers(device, 0, 40, 41, 100), integers(device, 0, 140, 170, 190)
    leaves = operands(device, (100,), (190,), grad=True)
    output, lse, _ = flash_attn_varlen_func(
        *leaves, *starts, 59, 140, return_attn_probs=True, **options
    )
    check_packed(options, *leaves, *map(slices, starts), output, lse, differentiate(output, leaves))


@pytest.mark.parametrize("name", ["causal", "capped_alibi", "mods"])
def test_unused_queries_and_keys_may_hold_anything(device, name):
    options = on_device(OPTIONS[name], device)
    starts = integers(device, 0, 40, 50, 100), integers(device, 0, 90, 120, 190)
    used = integers(device, 25, 0, 50), integers(device, 60, 30, 20)
    rows = list(map(slices, starts, used))
    q, k, v = leaves = operands(device, (100,), (190,))
    q[25:50], k[60:90], v[60:90] = math.nan, math.nan, math.nan
    leaves = [x.requires_grad_() for x in leaves]
    output, lse = hopper.flash_attn_varlen_func(
        *leaves, *starts, 50, 90, *used, return_attn_probs=True, **options
    )
    grads = differentiate(output, leaves)
    check_packed(options, *leaves, *rows, output, lse, grads)
    assert all((x == 0).all() for x in (output[25:50], grads[1][25:50], grads[2][60:120]))


def test_stacked_forms_take_their_options_by_position(device):
    options = on_device({"softmax_scale": 0.2, "causal": True, "window_size": (9, 0)}, device)
    options |= {"softcap": 3.0, "alibi_slopes": torch.tensor(SLOPES, device=device)}
    rest = 0.0, *options.values(), False, True
    qkv, starts = normal(device, 2, 30, 3, HEADS, DIM, grad=True), integers(device, 0, 30, 60)
    packed = qkv.flatten(0, 1)
    for output, lse, _ in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *rest),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *rest),
        flash_attn.flash_attn_varlen_qkvpacked_func(packed, starts, 30, *rest),
        flash_attn.flash_attn_varlen_kvpacked_func(
            packed[:, 0], packed[:, 1:], starts, starts, 30, 30, *rest
        ),
    ):
        output = output.view(2, 30, HEADS, DIM)
        lse = lse if lse.dim() == 3 else lse.view(HEADS, 2, 30).transpose(0, 1)
        grad_output, grad = differentiate(output, [qkv])
        check_batch(options, *qkv.unbind(2), output, lse, [grad_output, *grad.unbind(2)])


SHARED = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic"
BOUNDS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DESCALES = "q_descale k_descale v_descale"
THIRD = (
    f"softmax_scale causal qv {DESCALES} window_size attention_chunk softcap num_splits pack_gqa"
)
POSITIONS = {
    flash_attn_func: f"q k v {SHARED} return_attn_probs",
    flash_attn_varlen_func: f"q k v {BOUNDS} {SHARED} return_attn_probs block_table",
    flash_attn.flash_attn_with_kvcache: """
        q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad
        block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes
        num_splits return_softmax_lse""",
    hopper.flash_attn_func: f"q k v {THIRD} deterministic sm_margin return_attn_probs",
    hopper.flash_attn_varlen_func: f"""
        q k v {BOUNDS} seqused_q seqused_k {THIRD} deterministic sm_margin return_attn_probs""",
    hopper.flash_attn_with_kvcache: f"""
        q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad
        page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {DESCALES}
        softmax_scale causal window_size attention_chunk softcap rotary_interleaved
        scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse""",
}


def test_arguments_have_flash_attns_positions():
    for function, names in POSITIONS.items():
        parameters = inspect.signature(function).parameters.values()
        assert [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD] == names.split()


@pytest.mark.parametrize("window", [torch.tensor([5, 2]), [5, 2], (5, 2)])
def test_a_window_may_be_any_pair_of_ints(window):
    q, k, v = operands("cpu", (1, 20), (1, 20))
    check_batch({"window_size": (5, 2)}, q, k, v, flash_attn_func(q, k, v, window_size=window))


@pytest.mark.parametrize("window", [None, (None, None), (-7, -2), (19, 2**70)])
def test_a_window_that_hides_nothing_is_no_window(window):
    q, k, v = operands("cpu", (1, 20), (1, 20))
    check_batch({}, q, k, v, flash_attn_func(q, k, v, window_size=window))


def test_sinks_get_their_gradient(device):
    q, k, v = operands(device, (1, 20), (1, 9))
    sinks = torch.tensor([1.0, -1.0, 0.0, -math.inf], device=device, requires_grad=True)
    output = flash_attn_func(q, k, v, causal=True, learnable_sink=sinks)
    grad_output, grad = differentiate(output, [sinks])

    q, k, v = (
        x[0].double().transpose(0, 1).repeat_interleave(HEADS // x.size(2), 0) for x in (q, k, v)
    )
    weights = (q @ k.mT / DIM**0.5).exp().tril(9 - 20)
    exact = weights @ v / (weights.sum(-1, True) + sinks.exp()[:, None, None] + 1e-100)
    (wanted,) = torch.autograd.grad(exact, sinks, grad_output[0].double().transpose(0, 1))
    bound = 8 * torch.finfo(output.dtype).eps * wanted.abs().max().item()
    torch.testing.assert_close(grad, wanted, rtol=0, atol=bound)


def test_qv_adds_a_product_with_the_values(device):
    q, k, v = operands(device, (2, 20), (2, 30))
    qv = torch.randn_like(q)
    output = hopper.flash_attn_func(q, k, v, None, True, qv)
    check_batch({"causal": True}, torch.cat([q, qv], -1), torch.cat([k, v], -1), v, output)


def test_version_3_splits_qkv_along_the_heads(device):
    q, k, v = operands(device, (2, 20), (2, 20))
    qkv, function = torch.cat([q, k, v], 2), hopper.flash_attn_qkvpacked_func
    for attend in function, compiled_whole(function, dynamic=True):
        results = attend(qkv, causal=True, num_heads_q=HEADS, return_attn_probs=True)
        check_batch({"causal": True}, q, k, v, *results)


def test_combining_parts_of_the_keys_gives_the_whole(device):
    q, k, v = operands(device, (2, 20), (2, 30))
    parts = [
        hopper.flash_attn_func(q, k[:, at], v[:, at], return_attn_probs=True)
        for at in (slice(11), slice(0), slice(11, 30))
    ]
    outputs, lses = map(torch.stack, zip(*parts, strict=True))
    outputs[1] = math.nan
    output, lse = hopper.flash_attn_combine(outputs.float(), lses.mT, out_dtype=q.dtype)
    check_batch({}, q, k, v, output, lse.mT)


@pytest.mark.parametrize("is_packed", [False, True])
def test_probabilities_show_what_dropout_dropped(device, is_packed):
    q, k, v = (x.float() for x in operands(device, (2, 24), (2, 40)))
    options = {"dropout_p": 0.3, "causal": True, "return_attn_probs": True}
    torch.manual_seed(1)
    kept = next_mask((2, HEADS, 24, 40), 0.3, device)
    torch.manual_seed(1)
    if is_packed:
        starts = integers(device, 0, 24, 48), integers(device, 0, 40, 80)
        packed = [x.flatten(0, 1) for x in (q, k, v)]
        output, _, signed = flash_attn_varlen_func(*packed, *starts, 24, 40, **options)
    else:
        output, _, signed = flash_attn_func(q, k, v, **options)
    assert torch.equal(signed > 0, kept.tril(16))
    weights = signed.clamp(min=0) / signed.abs().sum(-1, keepdim=True) / 0.7
    wanted = torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(2, 2))
    torch.testing.assert_close(output.view(wanted.shape), wanted)


def test_no_queries_or_no_keys_give_zeros(device):
    for queries, keys in (0, 5), (5, 0):
        leaves = operands(device, (2, queries), (2, keys), grad=True)
        output = flash_attn_func(*leaves, causal=True)
        check_batch({}, *leaves, output, None, differentiate(output, leaves))


def test_autocast_leaves_16_bits_alone(device):
    q, k, v = operands(device, (1, 9), (1, 9))
    with torch.autocast(device, torch.bfloat16):
        assert flash_attn_func(q.half(), k.half(), v.half()).dtype == torch.float16
        assert flash_attn_func(q.float(), k.float(), v.half()).dtype == torch.bfloat16


def training_step(q, k, v, starts, slopes):
    options = {"causal": True, "window_size": (6, 0), "softcap": 5.0, "alibi_slopes": slopes}
    dense = flash_attn_func(q, k, v, s_aux=slopes, deterministic=True, **options)
    packed = flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 9, 9, **options)
    return dense + packed


def test_compiles_whole_with_dynamic_lengths(device):
    compiled = compiled_whole(training_step, dynamic=True)
    rest = integers(device, 0, 3, 9), torch.tensor(SLOPES, device=device)
    for stance, queries, keys in ("default", 11, 20), ("fail_on_recompile", 13, 27):
        leaves = operands(device, (3, queries), (3, keys), grad=True)
        with torch.compiler.set_stance(stance):
            outputs = compiled(*leaves, *rest), training_step(*leaves, *rest)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*[torch.autograd.grad(x.sum(), leaves) for x in outputs])


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_boundaries():
    leaves = operands("cuda", (3, 11), (3, 20))
    rest = integers("cuda", 0, 3, 9), torch.tensor(SLOPES, device="cuda")
    graph, output = captured_after_warm_up(lambda: training_step(*leaves, *rest))
    rest[0][1:] += 2
    graph.replay()
    with torch_must_not_synchronise():
        wanted = training_step(*leaves, *rest)
    assert torch.equal(output, wanted)


@pytest.mark.gpu
def test_new_lengths_compile_nothing():
    def run(queries, keys):
        leaves = operands("cuda", (1, queries), (1, keys))
        flash_attn_func(*leaves, causal=True)
        flash_attn_func(*leaves, window_size=(30, 2))
        flash_attn_func(*leaves, causal=True, window_size=(keys, 0))

    run(20, 100)
    before = _native.jit_statistics()
    for step in range(1, 9):
        run(20 + step, 100 + 7 * step)
    assert _native.jit_statistics() == before


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_deterministic_gradients_repeat_exactly(is_packed):
    leaves = operands("cuda", (1, 700), (1, 3000), grad=True)
    starts = integers("cuda", 0, 700), integers("cuda", 0, 3000)
    grad_output = torch.randn_like(leaves[0])

    def run():
        if is_packed:
            packed = [x[0] for x in leaves]
            output = flash_attn_varlen_func(*packed, *starts, 700, 3000, deterministic=True)[None]
        else:
            output = flash_attn_func(*leaves, deterministic=True)
        return dict(enumerate(torch.autograd.grad(output, leaves, grad_output)))

    assert_repeats_exactly(run(), run, 20)


X = torch.zeros(2, 6, 4, 8)
MISTAKES = [
    ({"q": X[0]}, ValueError, "q must be [batch, seqlen, heads, head_dim], got shape [6, 4, 8]"),
    ({"k": None}, TypeError, "k must be a tensor"),
    ({"v": X.double()}, ValueError, "v must be float32, bfloat16, float16"),
    ({"k": X[:, :, :3], "v": X[:, :, :3]}, ValueError, "heads"),
    ({"k": X[:1], "v": X[:1]}, ValueError, "batch"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be in [0, 1]"),
    ({"window_size": 5}, ValueError, "window_size must be two ints, got 5"),
    ({"window_size": (1.5, 0)}, ValueError, "window_size must be two ints"),
    ({"softcap": math.nan}, ValueError, "softcap must be finite"),
    ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes must be [4], got shape [3]"),
    ({"alibi_slopes": torch.ones(1, 4)}, ValueError, "alibi_slopes must be [2, 4]"),
    ({"sinks": torch.ones(2)}, ValueError, "sinks must be [4]"),
    ({"sinks": torch.ones(4), "s_aux": torch.ones(4)}, ValueError, "got several"),
    ({"out": X[:1]}, ValueError, "out must be [2, 6, 4, 8]"),
    ({"out": X.half()}, ValueError, "out must be torch.float32"),
    ({"k": X.to(torch.float8_e5m2)}, NotImplementedError, "float8 is implemented only in"),
    ({"mask_mod": X}, TypeError, "mask_mod must be a function"),
    ({"is_causal": True}, TypeError, "unexpected keyword argument 'is_causal'"),
]


@pytest.mark.parametrize(("change", "error", "message"), MISTAKES)
def test_a_mistake_gets_an_error_that_names_it(change, error, message):
    with pytest.raises(error, match=f"^flash_attn_func: .*{re.escape(message)}"):
        flash_attn_func(**{"q": X, "k": X, "v": X} | change)


def test_packed_keys_need_boundaries_or_pages():
    starts = integers("cpu", 0, 6)
    with pytest.raises(TypeError, match="cu_seqlens_k must be a tensor"):
        flash_attn_varlen_func(X[0], X[0], X[0], starts, seqused_k=starts[1:])
    with pytest.raises(TypeError, match="cu_seqlens_q must be a tensor"):
        flash_attn_varlen_func(X[0], X[0], X[0], None, starts)
    with pytest.raises(ValueError, match=r"q must be \[tokens, heads, head_dim\]"):
        flash_attn_varlen_func(X, X, X, starts, starts)
    with pytest.raises(ValueError, match=r"qkv must be \[tokens, 3, heads, head_dim\]"):
        flash_attn.flash_attn_varlen_qkvpacked_func(X, starts, 6)
