"""`attn_implementation="torchkeel"` for the models of transformers.

A model describes its mask once for each forward pass, as a function of positions. `make_mask` keeps
it as a function, and each layer's `_attend` hands it to the kernel, so no mask is ever built.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface, AttentionMaskInterface

from torchkeel._library import autocast_dtype, needs_dispatch
from torchkeel.attention import AuxRequest, flex_attention, mods, varlen_attn
from torchkeel.attention._dense import OUTPUT_TOKENS_FIRST, attend_dense
from torchkeel.attention._preparation import check_operands
from torchkeel.attention._tracer import MaskMod, ScoreMod
from torchkeel.sparse._hooks.quantizer import register_sparse_format

from . import _transformers_packing as packing
from . import _transformers_paging as paging
from ._transformers_mask import ADVICE, NAME, PREFIX, TorchkeelMask, make_mask
from ._transformers_models import adapt_models_on_use
from ._transformers_terms import Terms

__all__ = ["register"]

# With these a model selects keys. To ignore one would give wrong results.
_UNSUPPORTED = ("indices", "block_indices", "sinks")
_CAUSAL = mods.causal()


def register() -> None:
    """Lets models be loaded with, or switched to, `attn_implementation="torchkeel"`."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, make_mask)
    adapt_models_on_use()
    paging.allow_continuous_batching()
    register_sparse_format()


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: TorchkeelMask | BlockMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The output as `[batch, queries, heads, value_dim]`, and None for the weights."""
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise NotImplementedError(
                f"{PREFIX}: {type(module).__name__} passes `{name}`, which is not supported. "
                f"{ADVICE}"
            )
    if options.get("output_attentions"):
        raise NotImplementedError(
            f"{PREFIX}: the weights are never built, so output_attentions=True needs "
            'attn_implementation="eager"'
        )
    is_usual = softcap is None and s_aux is position_bias is cu_seq_lens_q is None and dropout == 0
    if is_usual and type(scaling) is float and not needs_dispatch(None, query, key, value):
        output = _attend_directly(module, query, key, value, attention_mask, scaling, is_causal)
        if output is not None:
            return output, None

    batch, heads, queries, _ = query.shape
    shape = batch, heads, queries, key.size(2)
    biases = [] if position_bias is None else [_reader("position_bias", position_bias, shape)]
    wants_lse = s_aux is not None
    if dropout == 0:  # With dynamic shapes, torch.compile would make even this a symbol.
        dropout = 0.0
    if "write_index" in options:
        if biases:
            raise NotImplementedError(f"{PREFIX}: continuous batching takes no position bias")
        inputs = query, key, value, cu_seq_lens_q, cu_seq_lens_k
        results = paging.attend(module, *inputs, scaling, _score_mod(softcap), wants_lse, options)
        return _in_rows(results, batch, queries, s_aux), None

    mask = block_mask = None
    cu_seq: Any = None
    if isinstance(attention_mask, TorchkeelMask):
        _require_lengths(attention_mask, shape)
        attention_mask = attention_mask.for_batch(batch)
        mask, cu_seq = attention_mask.keeps, attention_mask.cu_seq
    elif isinstance(attention_mask, Tensor):
        read = _reader("attention_mask", attention_mask[..., : shape[3]], shape)
        if attention_mask.is_floating_point():
            biases.append(read)
        else:
            mask = read
    elif attention_mask is not None:
        block_mask = attention_mask
    else:
        mask = _implied_mask(module, queries, is_causal)

    score_mod = _score_mod(softcap, *biases)
    is_marked = cu_seq_lens_q is not None and packing.is_described_by_boundaries(module)
    if cu_seq is None and not is_marked:
        results = flex_attention(
            *(query, key, value, score_mod, block_mask, scaling, True, wants_lse),
            mask_mod=mask,
            dropout_p=dropout,
        )
        output = (
            results if s_aux is None else mods.apply_sinks(results[0], results[1], s_aux.flatten())
        )
        return output.transpose(1, 2).contiguous(), None

    _require_self_attention(shape)
    if isinstance(attention_mask, TorchkeelMask):
        terms = attention_mask.terms(is_cut=not is_marked)
    elif block_mask is not None:
        terms = Terms(others=(packing.as_function(block_mask, query, key, value),))
    else:
        terms = Terms((-1, 0)) if mask is _CAUSAL else Terms(others=(mask,) if mask else ())
    cu_seq_k = cu_seq
    if is_marked:
        cu_seq = cu_seq_k = packing.boundaries_with_rows(cu_seq_lens_q, query)
        if cu_seq_lens_k is not None and cu_seq_lens_k is not cu_seq_lens_q:
            cu_seq_k = packing.boundaries_with_rows(cu_seq_lens_k, key)
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    results = varlen_attn(
        *(query, key, value, cu_seq, cu_seq_k),
        **packing.modifications(terms, score_mod, cu_seq, cu_seq_k, batch, queries),
        return_aux=AuxRequest(lse=True) if wants_lse else None,
        scale=scaling,
        window_size=terms.window,
        enable_gqa=True,
        dropout_p=dropout,
    )
    return _in_rows(results, batch, queries, s_aux), None


def _attend_directly(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: object,
    scale: float,
    is_causal: bool | None,
) -> Tensor | None:
    """The shortest way, since small models wait for the host. None if the call cannot take it."""
    if dtype := autocast_dtype(query):
        check_operands(query, key, value, None, None)  # The cast would hide a wrong dtype.
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if type(mask) is TorchkeelMask:
        return mask.attend(query, key, value, scale)
    if mask is not None or key.size(0) != query.size(0):
        return None
    implied = None, _implied_mask(module, query.size(2), is_causal), None
    return attend_dense("flex_attention", implied, query, key, value, scale, OUTPUT_TOKENS_FIRST)


def _implied_mask(module: nn.Module, queries: int, is_causal: bool | None) -> MaskMod | None:
    """That of a layer which is given none. If it does not say, it sees all, as in eager mode."""
    if queries > 1 and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        return _CAUSAL
    return None


def _in_rows(results: Any, batch: int, length: int, sinks: Tensor | None) -> Tensor:
    """The output of `varlen_attn` as a layer wants it. With sinks, the LSE comes with it."""
    output: Tensor = results
    if sinks is not None:
        by_head = results[0].transpose(0, 1)[None], results[1][None]
        output = mods.apply_sinks(*by_head, sinks.flatten())[0].transpose(0, 1)
    return output.contiguous().view(batch, length, *output.shape[1:])


def _score_mod(softcap: float | None, *biases: MaskMod) -> ScoreMod | None:
    def modify(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        for bias in biases:
            score = score + bias(b, h, q, k)
        return score

    return modify if biases or softcap is not None else None


def _reader(name: str, tensor: Tensor, shape: tuple[int, ...]) -> MaskMod:
    """Broadcasts by reading index 0, since expanding `tensor` would enlarge its gradient."""
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"{PREFIX}: {name} must broadcast to {shape}, got shape {tuple(tensor.shape)}"
        )
    table = tensor[(None,) * (4 - tensor.dim())]
    if not table.is_floating_point():
        table = table.bool()
    # Each index is kept where the call's own size is 1, so that such a call needs no other kernel.
    is_read = [size == wanted for size, wanted in zip(table.shape, shape, strict=True)]

    def read(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return table[tuple(i if x else 0 for i, x in zip((b, h, q, k), is_read, strict=True))]

    return read


def _require_lengths(mask: TorchkeelMask, shape: tuple[int, ...]) -> None:
    queries, keys = mask.shape[2:]
    if (queries != 1 and queries != shape[2]) or keys != shape[3]:
        raise ValueError(
            f"{PREFIX}: the mask was made for {queries} queries and {keys} keys, got {shape[2]} "
            f"and {shape[3]}"
        )


def _require_self_attention(shape: tuple[int, ...]) -> None:
    if shape[2] != shape[3]:
        raise ValueError(
            f"{PREFIX}: cu_seq_lens_q needs as many keys as queries, got {shape[3]} and "
            f"{shape[2]}. For cross-attention or a cache, pad the batch instead of packing it"
        )
