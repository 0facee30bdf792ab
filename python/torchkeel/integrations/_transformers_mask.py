"""A model's mask as a formula, which transformers carries from `make_mask` to each layer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from torchkeel.attention._tracer import MaskMod

NAME = "torchkeel"
PREFIX = f'attn_implementation="{NAME}"'
ADVICE = 'Load it with attn_implementation="sdpa" or "eager"'

_NOT_A_TENSOR = f"{PREFIX}: this model uses its mask as a tensor, but that is a formula. {ADVICE}"
# These take a `BlockMask` for their own, and would drop ours without a word.
_DROP_THE_MASK = ("doge",)


class TorchkeelMask(BlockMask):
    """It has no blocks, but transformers passes on only tensors and these."""

    ndim = 4

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        pattern: MaskMod,
        offsets: Tensor | None = None,
        is_token: Tensor | None = None,
        cu_seq: Tensor | None = None,
    ) -> None:
        self._shape = shape
        self.pattern = pattern  # Of positions in the whole sequence.
        self.offsets = offsets  # The positions of the first query and the first key.
        self.is_token = is_token  # [batch, keys], false for padding.
        self.cu_seq = cu_seq  # The runs of the pattern's first sequence ids, with rows end to end.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self._shape

    def keeps(self, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        if self.offsets is None:
            kept = self.pattern(b, h, q, k)
        else:
            kept = self.pattern(b, h, q + self.offsets[0], k + self.offsets[1])
        return kept if self.is_token is None else kept & self.is_token[b, k]

    def for_batch(self, batch: int) -> "TorchkeelMask":
        """A mask of one row serves a whole batch, as a tensor would."""
        if self._shape[0] != 1 or batch == 1:
            return self
        shape = (batch, *self._shape[1:])
        return TorchkeelMask(shape, lambda b, h, q, k: self.keeps(b * 0, h, q, k))

    def to(self, device: Any = None, dtype: object = None, **unused: Any) -> "TorchkeelMask":
        """For a model whose layers are on several devices. A formula has no dtype to change."""
        if device is None or isinstance(device, torch.dtype):
            return self
        tensors = self.offsets, self.is_token, self.cu_seq
        moved = [x if x is None else x.to(device) for x in tensors]
        return TorchkeelMask(self._shape, self.pattern, *moved)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> "TorchkeelMask":
        if function is torch.cat:
            return _concatenate(*args, **(kwargs or {}))
        raise TypeError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR}. It asked for `{name}`")

    def _refuse(self, *operands: object) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    __getitem__ = __setitem__ = __neg__ = __invert__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __or__ = _refuse

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (int, float)):  # Python would answer False for the whole mask.
            self._refuse()
        return self is other

    __hash__ = BlockMask.__hash__

    def __repr__(self) -> str:
        return f"TorchkeelMask(shape={self._shape})"

    __str__ = __repr__


def make_mask(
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
    use_vmap: bool = False,
    **unused: Any,
) -> TorchkeelMask:
    if config is not None and config.model_type in _DROP_THE_MASK:
        raise NotImplementedError(
            f"{PREFIX}: {config.model_type} models need a mask that is a tensor. {ADVICE}"
        )
    if use_vmap:
        # The model has added a term of its own, whose sequence ids need not come in runs. Wrapping
        # the function keeps it from being taken apart.
        mask_function = functools.partial(mask_function)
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


def _concatenate(tensors: Sequence[Any], dim: int = 0) -> TorchkeelMask:
    """T5Gemma 2 attends to its own keys and to the encoder's at once, under two masks joined."""
    is_pair = len(tensors) == 2 and all(isinstance(mask, TorchkeelMask) for mask in tensors)
    if not is_pair or dim not in (-1, 3) or tensors[0].shape[:3] != tensors[1].shape[:3]:
        raise TypeError(_NOT_A_TENSOR)
    first, second = tensors
    batch, heads, queries, split = first.shape

    def keeps(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        in_first = first.keeps(b, h, q, k.clamp(max=split - 1))
        return torch.where(k < split, in_first, second.keeps(b, h, q, (k - split).clamp(min=0)))

    return TorchkeelMask((batch, heads, queries, split + second.shape[3]), keeps)
