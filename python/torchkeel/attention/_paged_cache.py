"""A pool of pages for one layer's keys and values, with the tables that `decode` reads."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import positive_size, require_tensor, require_tensors, wrong_dtype
from torchkeel._internals import version_of
from torchkeel._library import WIDE_FLOATS

from ._append import append_to_cache
from ._scales import FLOAT8, Scale, checked_scales


class PagedCache:
    """Keys and values of `batch` sequences, which take pages from one pool as they grow.

    The tensors `key`, `value`, `lengths` and `page_table` are the arguments of `decode`, and never
    move. `reserve`, `share_prefix` and `release` update the page tables from the host. `append`
    runs on the device alone, so a CUDA graph can hold it. No method waits for the device.

    A cache with a float8 `dtype` stores each key divided by `key_scale`, and each value divided by
    `value_scale`: a number, or a float32 tensor of shape `[]` or `[key_heads]`. Pass the attributes
    of those names to `decode` and `varlen_attn`. They are None for a scale of 1.
    """

    key_scale: Tensor | None = None
    value_scale: Tensor | None = None
    _is_new = False  # Until the first `reserve` or `release`.

    def __init__(
        self,
        *,
        batch: int,
        max_length: int,
        pages: int,
        key_heads: int,
        head_dim: int,
        value_dim: int | None = None,
        page_size: int = 16,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        key_scale: Scale = None,
        value_scale: Scale = None,
    ) -> None:
        batch = _size("batch", batch)
        max_length = _size("max_length", max_length)
        pages = _size("pages", pages)
        key_heads = _size("key_heads", key_heads)
        head_dim = _size("head_dim", head_dim)
        value_dim = head_dim if value_dim is None else value_dim
        value_dim = _size("value_dim", value_dim)
        page_size = _size("page_size", page_size)
        if dtype is not None and dtype not in WIDE_FLOATS + FLOAT8:
            raise wrong_dtype("PagedCache", "dtype", dtype, WIDE_FLOATS + FLOAT8)
        self.key, self.value = (
            torch.zeros((pages, key_heads, page_size, dim), dtype=dtype, device=device)
            for dim in (head_dim, value_dim)
        )
        self.key_scale, self.value_scale = checked_scales(
            "PagedCache", self.key, key_scale, value_scale
        )
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        self.page_table = self.lengths.new_full((batch, -(-max_length // page_size)), -1)
        self.max_length = max_length
        self.page_size = page_size
        self._free = list(reversed(range(pages)))
        self._owned: list[list[int]] = [[] for _ in range(batch)]
        self._is_new = True
        self._start_counting_references()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_references" not in state:  # Pickled by torchkeel 0.1.0, which shared no pages.
            del self._keys, self._values  # type: ignore[attr-defined]
            self._start_counting_references()

    def _start_counting_references(self) -> None:
        self._references = Counter(page for owned in self._owned for page in owned)
        # Whether a page has several references, for `append` to read on the device.
        self._is_shared = self.key.new_zeros(len(self.key), dtype=torch.bool)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def reserve(self, sequence: int, length: int) -> None:
        """Gives a sequence the pages for `length` tokens in all."""
        owned, length = self._pages_of(sequence), _integer("length", length)
        if not 0 <= length <= self.max_length:
            raise ValueError(
                f"PagedCache: length must be from 0 to {self.max_length}, got {length}"
            )
        wanted = -(-length // self.page_size) - len(owned)
        if wanted > 0:
            pages = self._take_pages(wanted, length)
            # Only the new entries, since the caller may have evicted earlier ones.
            entries = self.page_table[sequence, len(owned) : len(owned) + wanted]
            entries.copy_(torch.tensor(pages, dtype=torch.int32, device="cpu"), non_blocking=True)
            owned += pages

    def share_prefix(self, source: int, target: int, length: int) -> None:
        """Makes the idle sequence `target` start with the first `length` tokens of `source`.

        Both then hold the prefix's whole pages. A partly filled last page is copied, so that each
        appends to pages of its own.
        """
        lent, owned = self._pages_of(source, "source"), self._pages_of(target, "target")
        length = _integer("length", length)
        if owned:
            raise ValueError(
                f"PagedCache: target must have no pages, got sequence {target} with {len(owned)}. "
                "Release it first, and reserve its other pages afterwards"
            )
        # The host cannot see a length on a GPU, but knows how many pages hold it.
        known = int(self.lengths[source]) if self.lengths.is_cpu else length
        if not 0 <= length <= min(known, len(lent) * self.page_size):
            raise ValueError(
                f"PagedCache: length must be from 0 to that of sequence {source}, got {length}"
            )

        whole, rest = divmod(length, self.page_size)
        shared, copies = lent[:whole], self._take_pages(1 if rest else 0, length)
        owned += shared + copies
        self._references.update(shared)
        self._mark_shared(shared, True)
        # From the table and not from the books, so that evicted pages stay evicted.
        entries = self.page_table[target, : len(owned)]
        entries.copy_(self.page_table[source, : len(owned)])
        for page in copies:
            entries[whole].masked_fill_(entries[whole] >= 0, page)
            for pool in (self.key, self.value):
                pool[page, :, :rest].copy_(pool[lent[whole], :, :rest])
        # If the source is too short, the negative length is a fault for the next kernel to read it.
        self.lengths[target].copy_(torch.where(self.lengths[source] >= length, length, -length))

    def release(self, sequence: int) -> None:
        """Empties a sequence. Its pages return to the pool, except those that others hold."""
        owned, self._is_new = self._pages_of(sequence), False
        self._references.subtract(owned)
        self._free += [page for page in owned if self._references[page] == 0]
        self._mark_shared([page for page in owned if self._references[page] == 1], False)
        owned.clear()
        self.page_table[sequence].fill_(-1)
        self.lengths[sequence].zero_()

    def append(
        self,
        key: Tensor,
        value: Tensor,
        sequence: int | None = None,
        *,
        cu_seq: Tensor | None = None,
    ) -> None:
        """Stores new tokens after each sequence's last one, and advances the lengths.

        A token that has no reserved page, or whose page is shared, is a `ValueError`. On a GPU a
        later call raises it, as `torchkeel.check` does, and the sequence keeps its length. The
        same holds for a finite key or value that is too large for float8 at its scale. Tokens that
        are float8 already are stored as they are.

        Args:
            key: `[batch, key_heads, tokens, head_dim]`. The rows of idle sequences, which have no
                tokens and no pages, are padding. With `sequence` the batch is one, and with
                `cu_seq` the tokens are packed: `[tokens, key_heads, head_dim]`.
            value: Like `key`, with `value_dim`.
            sequence: The one sequence to append to.
            cu_seq: int32 or int64 `[batch + 1]`: 0, and then the end of each sequence's tokens.
        """
        require_tensors("PagedCache", ("key", "value"), key, value)
        if sequence is not None:
            sequence = self._checked_sequence("sequence", sequence)
        batch = len(self._owned)
        if cu_seq is not None:
            require_tensor("PagedCache", "cu_seq", cu_seq)
            _require_fit("cu_seq", cu_seq, (batch + 1,), self.key.device)

        for name, new, pool in (("key", key, self.key), ("value", value, self.value)):
            _, heads, _, dim = pool.shape
            if cu_seq is None:
                tokens = key.size(2) if key.dim() == 4 else 1
                shape: tuple[int, ...] = (batch if sequence is None else 1, heads, tokens, dim)
            else:
                shape = (key.size(0) if key.dim() == 3 else 1, heads, dim)
            _require_fit(name, new, shape, pool.device)
        if self._is_new and key.numel() and self._would_drop_every_token():
            raise ValueError(
                "PagedCache: a token must have a reserved page, but no sequence has ever had one. "
                "Call reserve(sequence, length) first. To warm a step up with every sequence idle, "
                "call release(0) first"
            )
        dtype = self.key.dtype
        if dtype in FLOAT8 and not key.dtype is value.dtype is dtype:
            if key.dtype in FLOAT8 or value.dtype in FLOAT8:
                raise TypeError(
                    f"PagedCache: float8 tokens must both be {dtype}, "
                    f"got {key.dtype} and {value.dtype}"
                )
            is_read = key.dtype is value.dtype and key.dtype in WIDE_FLOATS
            dtype = key.dtype if is_read else torch.float32
        key, value = (new.detach().to(dtype) for new in (key, value))
        cache = self.key, self.value, self.lengths, self.page_table, self._is_shared
        append_to_cache(key, value, cu_seq, sequence, *cache, self.key_scale, self.value_scale)

    def _would_drop_every_token(self) -> bool:
        """Of a new cache. Its caller may have filled the table, or will reserve before a replay."""
        if torch.compiler.is_dynamo_compiling():
            return True
        is_captured = self.key.is_cuda and torch.cuda.is_current_stream_capturing()
        return not is_captured and version_of(self.page_table) == 0

    def _take_pages(self, count: int, length: int) -> list[int]:
        if count > len(self._free):
            raise ValueError(
                f"PagedCache: {length} tokens need {count} more pages, and {len(self._free)} are "
                "free. Release a sequence, or make a larger pool"
            )
        pages = [self._free.pop() for _ in range(count)]
        self._references.update(pages)
        self._is_new &= not pages
        return pages

    def _mark_shared(self, pages: list[int], is_shared: bool) -> None:
        if pages:
            index = torch.tensor(pages, device="cpu").to(self.key.device, non_blocking=True)
            self._is_shared.index_fill_(0, index, is_shared)

    def _pages_of(self, sequence: int, name: str = "sequence") -> list[int]:
        return self._owned[self._checked_sequence(name, sequence)]

    def _checked_sequence(self, name: str, sequence: int) -> int:
        sequence, last = _integer(name, sequence), len(self._owned) - 1
        if not 0 <= sequence <= last:
            raise IndexError(f"PagedCache: {name} must be from 0 to {last}, got {sequence}")
        return sequence


def _integer(name: str, value: Any) -> int:
    """It may be an element of a tensor, such as `lengths[0] + 1`."""
    if isinstance(value, int):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"PagedCache: {name} must be an int, got {value!r}") from None


def _size(name: str, value: Any) -> int:
    return positive_size("PagedCache", name, _integer(name, value))


def _require_fit(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape:
        raise ValueError(f"PagedCache: {name} must have shape {shape}, got {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"PagedCache: {name} must be on {device}, got {tensor.device}")
