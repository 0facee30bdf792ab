"""The calls that well-known programs make, through the imports that they use."""

import importlib.util
import sys
import types

import pytest
import torch
from flash_reference import (
    DIM,
    HEADS,
    check_batch,
    check_packed,
    check_sequence,
    differentiate,
    from_pages,
    integers,
    normal,
    operands,
    plainly_rotated,
    slices,
)

import torchkeel.flash_attn


@pytest.fixture(autouse=True)
def _uninstall():
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


@pytest.fixture
def flash_attn():
    torchkeel.flash_attn.install()
    return importlib.import_module("flash_attn")


def test_install_gives_the_usual_imports():
    torchkeel.flash_attn.install()
    torchkeel.flash_attn.install()
    import flash_attn.layers.rotary
    import flash_attn_interface
    from flash_attn.bert_padding import pad_input
    from flash_attn.flash_attn_interface import flash_attn_func

    assert flash_attn.layers.rotary is torchkeel.flash_attn.layers.rotary
    assert flash_attn_interface is torchkeel.flash_attn.hopper
    assert pad_input is torchkeel.flash_attn.bert_padding.pad_input
    assert flash_attn_func is torchkeel.flash_attn.flash_attn_func
    assert importlib.util.find_spec("flash_attn") is not None
    with pytest.raises(ImportError):
        import flash_attn.ops.triton.layer_norm


def test_install_can_leave_version_3_out():
    torchkeel.flash_attn.install(flash_attn_3=False)
    assert "flash_attn" in sys.modules
    assert "flash_attn_interface" not in sys.modules


def test_install_after_another_flash_attn_is_an_error_and_changes_nothing():
    sys.modules["flash_attn_interface"] = types.ModuleType("flash_attn_interface")
    with pytest.raises(RuntimeError, match="before flash_attn_interface is imported"):
        torchkeel.flash_attn.install()
    assert "flash_attn" not in sys.modules


def test_install_answers_requests_for_flash_attn_from_the_hub(monkeypatch):
    kernels = types.ModuleType("kernels")
    kernels.get_kernel = lambda repo_id, version=None: (repo_id, version)
    kernels.has_kernel = lambda repo_id: False
    monkeypatch.setitem(sys.modules, "kernels", kernels)
    torchkeel.flash_attn.install()
    torchkeel.flash_attn.install()

    hopper, version_3 = torchkeel.flash_attn.hopper, "varunneal/flash-attention-3"
    assert kernels.has_kernel(version_3)
    assert kernels.get_kernel(version_3).flash_attn_interface is hopper
    assert kernels.get_kernel(version_3, version=1).flash_attn_func is hopper.flash_attn_func
    assert kernels.get_kernel("kernels-community/flash-attn2") is torchkeel.flash_attn
    assert not kernels.has_kernel("kernels-community/activation")
    assert kernels.get_kernel("kernels-community/activation", version=2)[1] == 2


@pytest.mark.any_torch
def test_install_does_not_confuse_transformers(flash_attn):
    utils = pytest.importorskip("transformers.utils")
    assert not utils.is_flash_attn_2_available()
    assert not utils.is_flash_attn_3_available()


@pytest.mark.parametrize("has_sinks", [False, True])
def test_transformers_unpads_attends_and_pads(device, flash_attn, has_sinks):
    options = {"causal": True, "softmax_scale": 0.1, "window_size": (15, 15)}
    options |= {"s_aux": normal(device, HEADS)} if has_sinks else {}
    q, k, v = leaves = operands(device, (2, 40), (2, 40), grad=True)
    check_batch(
        options, q, k, v, flash_attn.flash_attn_func(*leaves, deterministic=True, **options)
    )

    mask = torch.arange(40, device=device) >= integers(device, [0], [13])
    packed, indices, starts, longest, _ = flash_attn.bert_padding.unpad_input(q, mask)
    keys = [flash_attn.bert_padding.index_first_axis(x.flatten(0, 1), indices) for x in (k, v)]
    output = flash_attn.flash_attn_varlen_func(
        packed, *keys, starts, starts, longest, longest, deterministic=True, **options
    )
    output = flash_attn.bert_padding.pad_input(output, indices, 2, 40)
    grads = [x[mask] for x in differentiate(output, leaves)]
    check_packed(options, packed, *keys, slices(starts), slices(starts), output[mask], None, grads)


class Pages:
    """A prompt's chunk, a single token and a whole prompt. The first two share a page."""

    def __init__(self, device, page_size):
        self.q, self.k, self.v = operands(device, (61,), (5, page_size))
        self.table = integers(device, [3, 1], [3, 4], [0, -1])
        self.starts = integers(device, 0, 48, 49, 61)
        self.lengths = integers(device, page_size + 15, page_size + 1, 12)
        self.key_starts = torch.nn.functional.pad(self.lengths.cumsum(0).int(), (1, 0))

    def check(self, options, queries, outputs, lses=(None,) * 3):
        for b, (pages, length) in enumerate(zip(self.table, self.lengths, strict=True)):
            keys = [from_pages(pool, pages, length) for pool in (self.k, self.v)]
            check_sequence(options, b, queries[b], *keys, outputs[b], lses[b])

    def split(self, packed, dim=0):
        return packed.split(self.starts.diff().tolist(), dim)


def test_nano_vllm_and_megatron_prefill_and_decode_from_pages(device, flash_attn):
    x, options = Pages(device, 256), {"softmax_scale": 0.1, "causal": True}
    output, lse, _ = flash_attn.flash_attn_varlen_func(
        *(x.q, x.k, x.v),
        max_seqlen_q=48,
        cu_seqlens_q=x.starts,
        max_seqlen_k=271,
        cu_seqlens_k=x.key_starts,
        block_table=x.table,
        return_attn_probs=True,
        **options,
    )
    x.check(options, x.split(x.q), x.split(output), x.split(lse, 1))
    q = x.q[:3].unsqueeze(1)
    for splits in 0, 1, 4:
        output = flash_attn.flash_attn_with_kvcache(
            q, x.k, x.v, cache_seqlens=x.lengths, block_table=x.table, num_splits=splits, **options
        )
        x.check(options, q, output)


@pytest.mark.parametrize("has_all", [False, True])
def test_vllm_makes_one_call_for_prefill_and_decoding(device, flash_attn, has_all):
    x, options = Pages(device, 64), {"softmax_scale": 0.1, "causal": True, "window_size": [30, 0]}
    if has_all:
        slopes, sinks = torch.rand(2, HEADS, device=device)
        options |= {"softcap": 2.0, "alibi_slopes": slopes, "s_aux": sinks}
    # A checkpoint's scales come along even if the cache is not float8, and must then do nothing.
    scale = torch.tensor(0.3, device=device).expand(len(x.lengths), x.k.size(2))
    descales = dict.fromkeys(["q_descale", "k_descale", "v_descale"], scale)
    out = torch.empty_like(x.q)
    returned = flash_attn.flash_attn_varlen_func(
        q=x.q,
        k=x.k,
        v=x.v,
        out=out,
        cu_seqlens_q=x.starts,
        max_seqlen_q=48,
        seqused_k=x.lengths,
        max_seqlen_k=79,
        block_table=x.table,
        scheduler_metadata=None,
        fa_version=3,
        **descales,
        num_splits=0,
        **options,
    )
    assert returned is out
    x.check(options, x.split(x.q), x.split(out))


@pytest.mark.parametrize("window", [(8, 0), (40, 0)])
def test_nanochat_generates_what_it_trains_on(device, flash_attn, window):
    import flash_attn_interface

    options = {"causal": True, "window_size": window}
    q, k, v = leaves = operands(device, (2, 40), (2, 40), grad=True)
    output = flash_attn_interface.flash_attn_func(*leaves, **options)
    check_batch(options, q, k, v, output, None, differentiate(output, leaves))

    with torch.inference_mode():
        caches, lengths, steps = k.new_zeros(2, *k.shape), integers(device, 0, 0), []
        for query, key, value in zip(*[x.split([37, 1, 1, 1], 1) for x in leaves], strict=True):
            steps.append(
                flash_attn_interface.flash_attn_with_kvcache(
                    query, *caches, k=key, v=value, cache_seqlens=lengths, **options
                )
            )
            lengths += query.size(1)
    check_batch(options, q, k, v, torch.cat(steps, 1))


def test_wan_attends_from_video_to_text(device, flash_attn):
    import flash_attn_interface

    q, k, v = operands(device, (100,), (19,), dim=128)
    starts = integers(device, 0, 50, 100), integers(device, 0, 7, 19)
    shared = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1], "max_seqlen_q": 50}
    shared |= {"max_seqlen_k": 12, "softmax_scale": None, "causal": False, "deterministic": False}
    for output in (
        flash_attn.flash_attn_varlen_func(
            q=q, k=k, v=v, dropout_p=0, window_size=(-1, -1), **shared
        ),
        flash_attn_interface.flash_attn_varlen_func(
            q, k, v, seqused_q=None, seqused_k=None, **shared
        ),
    ):
        check_packed({}, q, k, v, *map(slices, starts), output)


def test_modernbert_rotates_packed_tokens_in_a_function_of_its_own(device, flash_attn):
    from flash_attn.layers.rotary import RotaryEmbedding
    from flash_attn.ops.triton.rotary import apply_rotary

    embedding = RotaryEmbedding(dim=DIM, base=1e4, pos_idx_in_fp32=True, device=device)
    leaf, starts = normal(device, 50, 3, HEADS, DIM, grad=True), integers(device, 0, 30, 50)
    embedding._update_cos_sin_cache(30, device=leaf.device, dtype=leaf.dtype)
    tables = embedding._cos_cached, embedding._sin_cached

    def turn(qkv, conjugate):
        both = qkv[:, :2].view(50, -1, DIM)
        apply_rotary(both, *tables, 0, starts, 30, inplace=True, conjugate=conjugate)
        return qkv

    class Turn(torch.autograd.Function):
        forward = staticmethod(lambda ctx, qkv: turn(qkv, False))
        backward = staticmethod(lambda ctx, grad: turn(grad.clone(), True))

    qkv, options = Turn.apply((leaf * 1).view(leaf.shape)), {"window_size": (8, 8)}
    output = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts, 30, **options)
    positions = torch.cat([torch.arange(30), torch.arange(20)])
    wanted = [plainly_rotated(leaf[:, i], *tables, positions, False) for i in range(2)]
    wanted = torch.stack([*wanted, leaf[:, 2]], 1)
    torch.testing.assert_close(qkv, wanted)
    grad_output, grad, grad_leaf = differentiate(output, [qkv, leaf])
    rows, grads = slices(starts), [grad_output, *grad.unbind(1)]
    check_packed(options, *qkv.unbind(1), rows, rows, output, None, grads)
    torch.testing.assert_close(grad_leaf, torch.autograd.grad(wanted, leaf, grad)[0])
