"""A model's mask as a formula, which transformers carries from `make_mask` to each layer."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from torchkeel._library import needs_dispatch
from torchkeel.attention import mods, noop_mask
from torchkeel.attention._dense import OUTPUT_TOKENS_FIRST, run_dense
from torchkeel.attention._formulas import window_mask
from torchkeel.attention._tracer import MaskMod, trace

from . import _transformers_packing as packing
from ._transformers_terms import Terms, take_apart

NAME = "torchkeel"
PREFIX = f'attn_implementation="{NAME}"'
ADVICE = 'Load it with attn_implementation="sdpa" or "eager"'

_NOT_A_TENSOR = f"{PREFIX}: this model uses its mask as a tensor, but that is a formula. {ADVICE}"
# These take a `BlockMask` for their own, and would drop ours without a word.
_DROP_THE_MASK = ("doge",)
_ALL = slice(None)


class TorchkeelMask(BlockMask):
    """It has no blocks, but transformers passes on only tensors and these."""

    ndim = 4

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        terms: Terms,
        is_token: Tensor | None = None,
        shift: Tensor | None = None,
        cu_seq: Tensor | None = None,
        cuts_suffice: bool = False,
    ) -> None:
        self._shape = shape
        self._terms = terms
        self.is_token = is_token  # [batch, keys], false for padding.
        self.shift = shift  # How far the first query lies after the first key.
        self.cu_seq = cu_seq  # Where the last sequence ids cut the rows, which lie end to end.
        self._cuts_suffice = cuts_suffice  # Whether that leaves those ids nothing to hide.
        self.keeps = self._formula()  # None if it keeps every pair.
        self._traced: tuple[str, list[Tensor]] | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self._shape

    def _formula(self) -> MaskMod | None:
        """Of ready-made masks where it can be, since the layers need not trace those."""
        window, sequence_ids, others = self._terms
        parts: list[MaskMod] = []
        if (within := window_mask(*window)) is not None:
            parts.append(within if self.shift is None else mods.shift_mask(within, self.shift))
        parts += [*map(mods.documents, sequence_ids), *others]
        if self.is_token is not None:
            parts.append(mods.key_padding(self.is_token))
        if not parts:
            return None
        formula = parts.pop()
        for part in parts:
            formula = mods.Mask(part) & formula
        return formula

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        """A layer's output under this mask alone, for operands that need no dispatch and no cast.

        All layers share one trace. It is None if the call has to take the general way.
        """
        (batch, _, queries, _), (key_batch, _, keys, _) = query.shape, key.shape
        if self._shape != (batch, 1, queries, keys) or key_batch != batch:
            return None
        if self._traced is None:
            if self.cu_seq is not None:
                return None
            program, captures = trace((None, self.keeps, None), query.device)
            if captures and needs_dispatch(None, *captures):
                return None
            self._traced = program, captures
        return run_dense(*self._traced, query, key, value, scale, OUTPUT_TOKENS_FIRST)

    def terms(self, is_cut: bool) -> Terms:
        """What packed sequences have to obey, whose boundaries are `cu_seq` if `is_cut`."""
        if self.shift is not None:
            return Terms(others=() if self.keeps is None else (self.keeps,))
        window, ids, others = self._terms
        padding = () if self.is_token is None else (mods.key_padding(self.is_token),)
        return Terms(window, ids[:-1] if is_cut and self._cuts_suffice else ids, others + padding)

    def for_batch(self, batch: int) -> "TorchkeelMask":
        """A mask of one row serves a whole batch, as a tensor would."""
        keeps = self.keeps
        if self._shape[0] != 1 or batch == 1 or keeps is None:
            return self
        terms = Terms(others=(lambda b, h, q, k: keeps(b * 0, h, q, k),))
        cu_seq = None if self.cu_seq is None else packing.repeated(self.cu_seq, batch)
        return TorchkeelMask((batch, *self._shape[1:]), terms, cu_seq=cu_seq)

    def __getitem__(self, index: Any) -> "TorchkeelMask":
        """Gemma 4 runs its last layers only for the queries whose logits it keeps."""
        is_of_slices = type(index) is tuple and [type(x) for x in index] == [slice] * 4
        is_tail = is_of_slices and index == (_ALL, _ALL, slice(index[2].start, None), _ALL)
        if not is_tail or self.cu_seq is not None:  # Packed sequences need all their queries.
            self._refuse()
        batch, heads, queries, keys = self._shape
        first = index[2].indices(queries)[0]
        shape, shift = (batch, heads, queries - first, keys), _number(first, "cpu")
        later = () if self.keeps is None else (mods.shift_mask(self.keeps, shift),)
        return TorchkeelMask(shape, Terms(others=later))

    def to(self, device: Any = None, dtype: object = None, **unused: Any) -> "TorchkeelMask":
        """For a model whose layers are on several devices. A formula has no dtype to change."""
        if device is None or isinstance(device, torch.dtype):
            return self
        window, sequence_ids, others = self._terms
        terms = Terms(window, tuple(ids.to(device) for ids in sequence_ids), others)
        tensors = self.is_token, self.shift, self.cu_seq
        moved = [x if x is None else x.to(device) for x in tensors]
        return TorchkeelMask(self._shape, terms, moved[0], moved[1], moved[2], self._cuts_suffice)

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

    __setitem__ = __neg__ = __invert__ = __lt__ = __gt__ = _refuse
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
    allow_is_causal_skip: bool = False,
    use_vmap: bool = True,
    **unused: Any,
) -> TorchkeelMask:
    if config is not None and config.model_type in _DROP_THE_MASK:
        raise NotImplementedError(
            f"{PREFIX}: {config.model_type} models need a mask that is a tensor. {ADVICE}"
        )
    shape = (batch_size, 1, q_length, kv_length)
    terms = take_apart(mask_function)
    is_token = None if attention_mask is None else _of_keys(attention_mask, kv_offset, kv_length)
    if allow_is_causal_skip and q_length == 1 and not packing.is_in_graph(device):
        # A step of generation is bound by the host, so it pays to find what hides nothing.
        if terms.is_window() and not isinstance(q_offset, Tensor):
            left, right = terms.window
            before, after = q_offset - kv_offset, kv_offset + kv_length - 1 - q_offset
            if not (0 <= left < before or 0 <= right < after):
                terms = Terms()
        if is_token is not None and is_token.all():
            is_token = None

    if not isinstance(q_offset, Tensor) and q_offset == 0 and kv_offset == 0:
        ids = terms.sequence_ids[-1] if terms.sequence_ids else None
        if ids is None or not ids.shape == (batch_size, q_length) == (batch_size, kv_length):
            return TorchkeelMask(shape, terms, is_token)
        # transformers asks for vmap when the model has added a function. Otherwise it has made the
        # ids itself, by counting where `position_ids` restart.
        cuts = packing.cuts_of(ids, come_in_runs=not use_vmap)
        return TorchkeelMask(shape, terms, is_token, None, *cuts)
    if not terms.is_window():
        first_query, first_key = _number(q_offset, device), _number(kv_offset, device)

        def at_offsets(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return mask_function(b, h, q + first_query, k + first_key)

        return TorchkeelMask(shape, Terms(others=(at_offsets,)), is_token)
    shift = None if terms.window == (-1, -1) else _number(q_offset - kv_offset, device)
    return TorchkeelMask(shape, terms, is_token, shift)


def _of_keys(attention_mask: Tensor, first: int, count: int) -> Tensor:
    """Cropped to the keys that the cache holds. Its empty places count as padding."""
    missing = first + count - attention_mask.size(-1)
    if torch.compiler.is_compiling() or first or missing:
        attention_mask = nn.functional.pad(attention_mask, (-first, missing))
    return attention_mask.bool()


def _number(value: int | Tensor, device: torch.device | str) -> Tensor:
    """A tensor, so that one kernel serves every step. A copy, because a static cache advances its
    own before attention runs. In int32, which the compiler knows cannot wrap.
    """
    return torch.empty((), dtype=torch.int32, device=device).fill_(value)


def _concatenate(tensors: Sequence[Any], dim: int = 0) -> TorchkeelMask:
    """T5Gemma 2 attends to its own keys and to the encoder's at once, under two masks joined."""
    is_pair = len(tensors) == 2 and all(isinstance(mask, TorchkeelMask) for mask in tensors)
    if not is_pair or dim not in (-1, 3) or tensors[0].shape[:3] != tensors[1].shape[:3]:
        raise TypeError(_NOT_A_TENSOR)
    first, second = tensors
    batch, heads, queries, split = first.shape

    def keeps(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        in_first = (first.keeps or noop_mask)(b, h, q, k.clamp(max=split - 1))
        in_second = (second.keeps or noop_mask)(b, h, q, (k - split).clamp(min=0))
        return torch.where(k < split, in_first, in_second)

    return TorchkeelMask((batch, heads, queries, split + second.shape[3]), Terms(others=(keeps,)))
