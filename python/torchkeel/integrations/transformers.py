"""`attn_implementation="torchkeel"` for the models of transformers.

A model describes its mask once for each forward pass, as a function of positions. `make_mask` keeps
it as a function, and each layer's `_attend` hands it to the kernel, so no mask is ever built.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface, AttentionMaskInterface

from torchkeel.attention import AuxRequest, and_masks, flex_attention, mods, varlen_attn
from torchkeel.attention._formulas import causal
from torchkeel.attention._tracer import MaskMod, ScoreMod

from . import _transformers_packing as packing
from ._quantizer import register_sparse_format
from ._transformers_mask import ADVICE, NAME, PREFIX, TorchkeelMask, make_mask
from ._transformers_tables import fill_tables_on_use

__all__ = ["register"]

# With these a model selects keys, or pages its cache. To ignore one would give wrong results.
_UNSUPPORTED = ("indices", "block_indices", "sinks", "cache")


def register() -> None:
    """Lets models be loaded with, or switched to, `attn_implementation="torchkeel"`."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _make_mask)
    fill_tables_on_use()
    register_sparse_format()


def _make_mask(*args: Any, **kwargs: Any) -> TorchkeelMask:
    return packing.with_boundaries(make_mask(*args, **kwargs))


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
    cu_seq_lens_q: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The output as `[batch, queries, heads, value_dim]`, and None for the weights."""
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise NotImplementedError(
                f"{PREFIX}: {type(module).__name__} passes `{name}`, which is not supported. "
                f"{ADVICE}"
            )
    shape = (*query.shape[:3], key.size(2))
    biases = [] if position_bias is None else [_reader("position_bias", position_bias, shape)]
    mask: MaskMod | None = None
    terms = packing.Terms()  # The same mask, in the form for packed sequences.
    block_mask = None
    if isinstance(attention_mask, TorchkeelMask):
        _require_lengths(attention_mask, shape)
        attention_mask = attention_mask.for_batch(shape[0])
        mask = attention_mask.keeps
        if cu_seq_lens_q is not None or attention_mask.cu_seq is not None:
            terms = packing.terms_of(attention_mask)
    elif isinstance(attention_mask, Tensor):
        read = _reader("attention_mask", attention_mask[..., : shape[3]], shape)
        if attention_mask.is_floating_point():
            biases.append(read)
        else:
            mask, terms = read, packing.Terms(others=(read,))
    elif attention_mask is not None:
        block_mask = attention_mask
    elif shape[2] > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        mask, terms = causal, packing.Terms(window=(-1, 0))  # As transformers has it for SDPA.

    cu_seq = None
    if cu_seq_lens_q is not None and packing.is_described_by_boundaries(module):
        _require_self_attention(shape)
        cu_seq = packing.boundaries_with_rows(cu_seq_lens_q.to(query.device), shape[0], shape[2])
    elif isinstance(attention_mask, TorchkeelMask) and attention_mask.cu_seq is not None:
        cu_seq = attention_mask.cu_seq.to(query.device)
        terms = terms._replace(sequence_ids=terms.sequence_ids[1:])

    inputs, score_mod = (query, key, value), _score_mod(softcap, biases)
    common: dict[str, Any] = {"scale": scaling, "enable_gqa": True, "dropout_p": dropout}
    wants_lse = s_aux is not None
    if cu_seq is not None and block_mask is None:
        results = _attend_packed(inputs, cu_seq, terms, score_mod, wants_lse, common)
    else:
        if cu_seq is not None:  # Only `flex_attention` takes a block mask.
            mask = packing.same_sequence(packing.ids_of(cu_seq, shape[0], shape[2]))
        results = flex_attention(
            *inputs, score_mod, block_mask, return_lse=wants_lse, mask_mod=mask, **common
        )
    output = results if s_aux is None else mods.apply_sinks(results[0], results[1], s_aux.flatten())
    return output.transpose(1, 2).contiguous(), None


def _attend_packed(
    inputs: tuple[Tensor, Tensor, Tensor],
    cu_seq: Tensor,
    terms: packing.Terms,
    score_mod: ScoreMod | None,
    wants_lse: bool,
    options: dict[str, Any],
) -> Any:
    """`varlen_attn` with the layouts and the indices of `flex_attention`."""
    batch, _, length, _ = inputs[0].shape
    masks = [*terms.others, *map(packing.same_sequence, terms.sequence_ids)]
    indices = packing.in_rows(cu_seq, batch, length) if masks or score_mod else None
    if indices and masks:
        keeps = and_masks(*masks)
        options = {**options, "mask_mod": lambda b, h, q, k: keeps(*indices(b, h, q, k))}
    if indices and score_mod:
        modify = score_mod
        options = {**options, "score_mod": lambda s, b, h, q, k: modify(s, *indices(b, h, q, k))}

    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in inputs)
    aux = AuxRequest(lse=True) if wants_lse else None
    results = varlen_attn(
        query, key, value, cu_seq, return_aux=aux, window_size=terms.window, **options
    )
    output = (results[0] if wants_lse else results).unflatten(0, (batch, length)).transpose(1, 2)
    if not wants_lse:
        return output
    return output, results[1].unflatten(1, (batch, length)).transpose(0, 1)


def _score_mod(softcap: float | None, biases: list[MaskMod]) -> ScoreMod | None:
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
