"""`attn_implementation="torchkeel"` for the models of transformers.

A model describes its mask once for each forward pass, as a function of positions. `_make_mask`
keeps it as a function, and each layer's `_attend` hands it to the kernel, so no mask is ever built.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface, AttentionMaskInterface

from torchkeel.attention import and_masks, flex_attention, mods
from torchkeel.attention._formulas import causal
from torchkeel.attention._tracer import MaskMod, ScoreMod

from ._quantizer import register_sparse_format

__all__ = ["register"]

_NAME = "torchkeel"

# With these a model selects keys, or pages its cache. To ignore one would give wrong results.
_UNSUPPORTED = ("indices", "block_indices", "sinks", "cache")
# These take a `BlockMask` for their own, and would drop ours without a word.
_DROP_THE_MASK = ("doge",)


def register() -> None:
    """Lets models be loaded with, or switched to, `attn_implementation="torchkeel"`."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _make_mask)
    register_sparse_format()


class TorchkeelMask(BlockMask):
    """A mask as a formula. It has no blocks, but transformers passes on only tensors and these."""

    ndim = 4

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        pattern: MaskMod,
        offsets: Tensor | None,
        is_token: Tensor | None,
    ) -> None:
        self._shape = shape
        self._pattern = pattern  # Of positions in the whole sequence.
        self._offsets = offsets  # The positions of the first query and the first key.
        self._is_token = is_token  # [batch, keys], false for padding.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self._shape

    def keeps(self, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        if self._offsets is None:
            kept = self._pattern(b, h, q, k)
        else:
            kept = self._pattern(b, h, q + self._offsets[0], k + self._offsets[1])
        return kept if self._is_token is None else kept & self._is_token[b, k]

    def to(self, device: torch.device | str) -> "TorchkeelMask":
        """For a model whose layers are on several devices."""
        tensors = [x if x is None else x.to(device) for x in (self._offsets, self._is_token)]
        return TorchkeelMask(self._shape, self._pattern, *tensors)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            f'attn_implementation="{_NAME}": this model reads its mask as a tensor, but the mask '
            'is a formula. Use "sdpa" or "eager"'
        )

    def __repr__(self) -> str:
        return f"TorchkeelMask(shape={self._shape})"

    __str__ = __repr__


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    mask_function: MaskMod,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    config: Any = None,
    **unused: Any,
) -> TorchkeelMask:
    if config is not None and config.model_type in _DROP_THE_MASK:
        raise NotImplementedError(
            f'attn_implementation="{_NAME}": {config.model_type} models need a mask that is a '
            'tensor. Use "sdpa" or "eager"'
        )
    offsets = None
    if isinstance(q_offset, Tensor) or q_offset != 0 or kv_offset != 0:
        # In a tensor, so that one kernel serves every step. In a copy, because a static cache
        # advances its own before attention runs. In int32, which the compiler knows cannot wrap.
        offsets = torch.full((2,), kv_offset, dtype=torch.int32, device=device)
        offsets[0].fill_(q_offset)
    if attention_mask is not None:
        # Cropped to the keys that the cache holds. Its empty places count as padding.
        missing = kv_offset + kv_length - attention_mask.size(-1)
        attention_mask = nn.functional.pad(attention_mask, (-kv_offset, missing)).bool()
    shape = (batch_size, 1, q_length, kv_length)
    return TorchkeelMask(shape, mask_function, offsets, attention_mask)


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
                f'attn_implementation="{_NAME}": {type(module).__name__} passes `{name}`, which '
                'is not supported. Use "sdpa" or "eager"'
            )
    shape = (*query.shape[:3], key.size(2))
    masks: list[MaskMod] = []
    biases = [] if position_bias is None else [_reader("position_bias", position_bias, shape)]
    block_mask = None
    if isinstance(attention_mask, TorchkeelMask):
        _require_lengths(attention_mask, shape)
        masks.append(attention_mask.keeps)
    elif isinstance(attention_mask, Tensor):
        read = _reader("attention_mask", attention_mask[..., : shape[3]], shape)
        (biases if attention_mask.is_floating_point() else masks).append(read)
    elif attention_mask is not None:
        block_mask = attention_mask
    elif shape[2] > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        masks.append(causal)  # As transformers has it for SDPA.
    if cu_seq_lens_q is not None:
        masks.append(_same_sequence(cu_seq_lens_q, shape))

    results = flex_attention(
        query,
        key,
        value,
        _score_mod(softcap, biases),
        block_mask,
        scale=scaling,
        enable_gqa=True,
        return_lse=s_aux is not None,
        mask_mod=and_masks(*masks) if masks else None,
        dropout_p=dropout,
    )
    output = results if s_aux is None else mods.apply_sinks(results[0], results[1], s_aux.flatten())
    return output.transpose(1, 2).contiguous(), None


def _same_sequence(boundaries: Tensor, shape: tuple[int, ...]) -> MaskMod:
    batch, _, queries, keys = shape
    if queries != keys:
        raise ValueError(
            f'attn_implementation="{_NAME}": cu_seq_lens_q needs as many keys as queries, '
            f"got {keys} and {queries}"
        )
    tokens = torch.arange(batch * queries, dtype=boundaries.dtype, device=boundaries.device)
    sequence = torch.bucketize(tokens, boundaries, right=True, out_int32=True).view(batch, queries)
    return lambda b, h, q, k: sequence[b, q] == sequence[b, k]


def _score_mod(softcap: float | None, biases: list[MaskMod]) -> ScoreMod | None:
    def modify(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        for bias in biases:
            score = score + bias(b, h, q, k)
        return score

    return modify if biases or softcap is not None else None


def _reader(name: str, tensor: Tensor, shape: tuple[int, ...]) -> MaskMod:
    """Indices are clamped, which broadcasts `tensor` without enlarging its gradient."""
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f'attn_implementation="{_NAME}": {name} must broadcast to {shape}, '
            f"got shape {tuple(tensor.shape)}"
        )
    table = tensor[(None,) * (4 - tensor.dim())]
    if not table.is_floating_point():
        table = table.bool()
    return lambda b, h, q, k: table[b, h, q, k]


def _require_lengths(mask: TorchkeelMask, shape: tuple[int, ...]) -> None:
    queries, keys = mask.shape[2:]
    if (queries != 1 and queries != shape[2]) or keys != shape[3]:
        raise ValueError(
            f'attn_implementation="{_NAME}": the mask was made for {queries} queries and {keys} '
            f"keys, got {shape[2]} and {shape[3]}"
        )
