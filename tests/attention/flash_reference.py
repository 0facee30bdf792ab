"""flash-attn's options in plain torch, for one sequence at a time, and torch's FlashAttention-2."""

import math

import torch
from reference import assert_matches, default_dtype

from torchkeel.testing.attention.oracle import Inputs, Oracle, Results

HEADS, KEY_HEADS, DIM = 4, 2, 64
# What the FlashAttention-2 inside torch is built with.
TORCH_HAS = {"softmax_scale", "causal", "window_size"}


def normal(device, *shape, dtype=None, grad=False):
    return torch.randn(shape).to(device, dtype or default_dtype(device)).requires_grad_(grad)


def operands(device, query_rows, key_rows, grad=False, dim=DIM):
    """Seeded q, k and v, whose sizes before the heads are given."""
    torch.manual_seed(0)
    shapes = (*query_rows, HEADS), (*key_rows, KEY_HEADS), (*key_rows, KEY_HEADS)
    return [normal(device, *shape, dim, grad=grad) for shape in shapes]


def integers(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def on_device(options, device):
    """Makes tensors of the lists among a test's parameters."""
    return {
        name: torch.tensor(value, device=device) if isinstance(value, list) else value
        for name, value in options.items()
    }


def _plain_score_mod(options, sequence, shift, first_query):
    left, right = options.get("window_size", (-1, -1))
    right = 0 if options.get("causal") else right

    def modified(score, b, h, q, k):
        distance, seen = q + shift - k, (b + sequence, h, q + first_query, k)
        if cap := options.get("softcap"):
            score = cap * torch.tanh(score / cap)
        if (slopes := options.get("alibi_slopes")) is not None:
            score = score - (slopes[sequence] if slopes.dim() == 2 else slopes)[h] * distance.abs()
        if score_mod := options.get("score_mod"):
            score = score_mod(score, *seen)
        kept = ((distance <= left) | (left < 0)) & ((-distance <= right) | (right < 0))
        if chunk := options.get("attention_chunk"):
            kept = kept & ((q + shift) // chunk == k // chunk)
        if mask_mod := options.get("mask_mod"):
            kept = kept & mask_mod(*seen)
        return torch.where(kept, score, -math.inf)

    return modified


def _heads_first(tensor):
    return tensor.detach().transpose(0, 1)[None]


def check_sequence(options, sequence, q, k, v, output, lse=None, grads=None, in_cache=False):
    """Holds one sequence's `[tokens, heads, dim]` to the oracle, and to FlashAttention-2 on a GPU.

    `grads` are the gradients of the output, q, k and v.
    """
    if len(q) == 0 or len(k) == 0:
        assert all((x == 0).all() for x in (output, *(grads or [])[1:]))
        return
    grad_output, *gradients = grads or [torch.zeros_like(output)]
    inputs = Inputs(*map(_heads_first, (q, k, v, grad_output)))
    results = Results(_heads_first(output), lse if lse is None else lse[None])
    results = Results(*results[:2], *map(_heads_first, gradients))
    shift = len(k) - len(q)
    if (sinks := options.get("s_aux")) is not None:
        _check_with_sinks(options, sequence, inputs, results, sinks, shift if in_cache else 0)
        return
    score_mod = _plain_score_mod(options, sequence, shift, shift if in_cache else 0)
    oracle = Oracle(inputs, score_mod, None, options.get("softmax_scale"))
    assert_matches(oracle, results, f"sequence {sequence}")
    if q.is_cuda and q.size(-1) == v.size(-1) and options.keys() <= TORCH_HAS:
        _check_against_torch(options, inputs, results)


def _check_with_sinks(options, sequence, inputs, results, sinks, first_query):
    """A sink is a last key with no value."""
    keys = inputs.key.size(2)
    plain = _plain_score_mod(options, sequence, keys - inputs.query.size(2), first_query)

    def score_mod(score, b, h, q, k):
        return torch.where(k == keys, sinks.detach()[h], plain(score, b, h, q, k))

    def longer(x):
        return x if x is None else torch.nn.functional.pad(x, (0, 0, 0, 1))

    inputs = inputs._replace(key=longer(inputs.key), value=longer(inputs.value))
    results = results._replace(grad_key=longer(results.grad_key), grad_value=None)
    assert_matches(Oracle(inputs, score_mod, None, options.get("softmax_scale")), results)


def _check_against_torch(options, inputs, results):
    with torch.inference_mode(False), torch.enable_grad():
        q, k, v = leaves = [x.transpose(1, 2).clone().requires_grad_() for x in inputs[:3]]
        left, right = options.get("window_size", (-1, -1))
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            *(q, k, v, None, None, q.size(1), k.size(1), 0.0, False, False),
            scale=options.get("softmax_scale"),
            window_size_left=left,
            window_size_right=0 if options.get("causal") else right,
        )
        gradients = torch.autograd.grad(output, leaves, inputs.grad_output.transpose(1, 2).clone())
    for ours, theirs in zip((results[0], *results[2:]), (output, *gradients), strict=True):
        if ours is not None:  # Each of the two may be an ulp or two of the largest value away.
            bound = 4 * torch.finfo(q.dtype).eps * theirs.abs().max().clamp(min=1)
            assert (ours.transpose(1, 2) - theirs).abs().max() <= bound
    if results.lse is not None:
        torch.testing.assert_close(
            results.lse, lse.masked_fill(lse.isinf(), -math.inf), rtol=0, atol=1e-4
        )


def differentiate(output, leaves):
    """A random gradient of the output, and then those of the leaves."""
    grad_output = torch.randn_like(output)
    return [grad_output, *torch.autograd.grad(output, leaves, grad_output)]


def check_batch(options, q, k, v, output, lse=None, grads=None):
    for b in range(len(q)):
        own = (lse if lse is None else lse[b]), grads and [x[b] for x in grads]
        check_sequence(options, b, q[b], k[b], v[b], output[b], *own)


def check_packed(options, q, k, v, query_rows, key_rows, output, lse=None, grads=None):
    """The rows are a slice for each sequence."""
    for b, (rows, keys) in enumerate(zip(query_rows, key_rows, strict=True)):
        own = grads and [x[at] for x, at in zip(grads, (rows, rows, keys, keys), strict=True)]
        own_lse = lse if lse is None else lse[:, rows]
        check_sequence(options, b, q[rows], k[keys], v[keys], output[rows], own_lse, own)


def slices(starts, lengths=None):
    lengths = starts.diff() if lengths is None else lengths
    return [slice(a, a + n) for a, n in zip(starts[:-1].tolist(), lengths.tolist(), strict=True)]


def from_pages(pool, pages, length):
    return pool[pages.long()].flatten(0, 1)[:length]


def rotary_tables(device, positions, rotary_dim, dtype=None):
    angles = torch.rand(positions, rotary_dim // 2, generator=torch.Generator().manual_seed(1)) * 7
    return [x.to(device, dtype or default_dtype(device)) for x in (angles.cos(), angles.sin())]


def plainly_rotated(x, cos, sin, positions, interleaved):
    """`[tokens, heads, dim]`, with each pair of features as a complex number, in float64."""
    half = cos.size(1)
    index = torch.arange(half, device=x.device)
    real, imaginary = (2 * index, 2 * index + 1) if interleaved else (index, index + half)
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    turned = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turn
    result = x.double().index_copy(-1, real, turned.real).index_copy(-1, imaginary, turned.imag)
    return result.to(x.dtype)
