"""A pool of pages for one layer's keys and values, with the tables that `decode` reads."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import positive_size, require_tensors, wrong_dtype
from torchkeel._library import WIDE_FLOATS


class PagedCache:
    """Keys and values of `batch` sequences, which take pages from one pool as they grow.

    The tensors `key`, `value`, `lengths` and `page_table` are the arguments of `decode`, and never
    move. `reserve` and `release` keep the books on the host. `append` runs on the device alone, so
    a CUDA graph can hold it.
    """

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
    ) -> None:
        batch = _size("batch", batch)
        max_length = _size("max_length", max_length)
        pages = _size("pages", pages)
        key_heads = _size("key_heads", key_heads)
        head_dim = _size("head_dim", head_dim)
        value_dim = head_dim if value_dim is None else value_dim
        value_dim = _size("value_dim", value_dim)
        page_size = _size("page_size", page_size)
        if dtype is not None and dtype not in WIDE_FLOATS:
            raise wrong_dtype("PagedCache", "dtype", dtype, WIDE_FLOATS)
        # One more page, which `decode` never sees, takes the tokens that have none.
        self._keys, self._values = (
            torch.zeros((pages + 1, key_heads, page_size, dim), dtype=dtype, device=device)
            for dim in (head_dim, value_dim)
        )
        self.key, self.value = self._keys[:-1], self._values[:-1]
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        self.page_table = self.lengths.new_full((batch, -(-max_length // page_size)), -1)
        self.max_length = max_length
        self.page_size = page_size
        self._free = list(reversed(range(pages)))
        self._owned: list[list[int]] = [[] for _ in range(batch)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickling parts a view from its base."""
        vars(self).update(state)
        self.key, self.value = self._keys[:-1], self._values[:-1]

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
        if wanted > len(self._free):
            raise ValueError(
                f"PagedCache: {length} tokens need {wanted} more pages, and {len(self._free)} are "
                "free. Release a sequence, or make a larger pool"
            )
        if wanted > 0:
            # Only the new entries, since the caller may have evicted earlier ones.
            entries = self.page_table[sequence, len(owned) : len(owned) + wanted]
            owned += [self._free.pop() for _ in range(wanted)]
            pages = torch.tensor(owned[-wanted:], dtype=torch.int32, device="cpu")
            entries.copy_(pages, non_blocking=True)

    def release(self, sequence: int) -> None:
        """Empties a sequence, and returns its pages to the pool."""
        owned = self._pages_of(sequence)
        self._free += owned
        owned.clear()
        self.page_table[sequence].fill_(-1)
        self.lengths[sequence].zero_()

    def append(self, key: Tensor, value: Tensor, sequence: int | None = None) -> None:
        """Adds tokens, `[batch, key_heads, tokens, dimension]`, to each sequence or to one.

        Tokens past a sequence's reserved pages are dropped, so an idle one stays empty.
        """
        require_tensors("PagedCache", ("key", "value"), key, value)
        if sequence is not None:
            self._pages_of(sequence)
        rows = slice(None) if sequence is None else slice(sequence, sequence + 1)
        lengths, table = self.lengths[rows], self.page_table[rows]
        tokens = key.size(2) if key.dim() == 4 else 1
        for name, new, pool in (("key", key, self.key), ("value", value, self.value)):
            _require_shape(name, new.shape, (len(lengths), pool.size(1), tokens, pool.size(3)))
            if new.device != pool.device:
                raise ValueError(f"PagedCache: {name} must be on {pool.device}, got {new.device}")

        positions = lengths[:, None] + torch.arange(tokens, device=lengths.device)
        columns = positions // self.page_size
        pages = table.gather(1, columns.clamp(max=table.size(1) - 1))
        stored = (columns < table.size(1)) & (pages >= 0)
        pages, slots = pages.where(stored, self.key.size(0)), positions % self.page_size
        for new, pool in ((key, self._keys), (value, self._values)):
            pool[pages, :, slots] = new.detach().transpose(1, 2).to(pool.dtype)
        lengths += stored.sum(1, dtype=torch.int32)

    def _pages_of(self, sequence: int) -> list[int]:
        if not 0 <= _integer("sequence", sequence) < len(self._owned):
            last = len(self._owned) - 1
            raise IndexError(f"PagedCache: sequence must be from 0 to {last}, got {sequence}")
        return self._owned[sequence]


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


def _require_shape(name: str, shape: Sequence[int], wanted: tuple[int, ...]) -> None:
    if tuple(shape) != wanted:
        raise ValueError(f"PagedCache: {name} must have shape {wanted}, got {tuple(shape)}")
