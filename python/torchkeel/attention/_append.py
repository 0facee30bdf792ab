"""The operators that store new keys and values in a paged cache."""

from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from torchkeel import _native
from torchkeel._library import define, needs_dispatch

_APPEND, _STORE = _native.kernel("_append_to_cache"), _native.kernel("_store_tokens")
_WRITTEN = slice(4, 7)  # The arguments key_pages, value_pages and lengths.


def _run(*arguments: Any) -> None:
    # The dispatcher omits the scales where they are None.
    _native.call(_APPEND, *(*arguments, None, None)[:11])
    # Autograd, and masks that capture the lengths, learn of the change from these counts.
    increment_version(arguments[_WRITTEN])


_operator = define(
    "append_to_cache",
    "(Tensor key, Tensor value, Tensor? cu_seq, SymInt? sequence, Tensor(a!) key_pages, "
    "Tensor(b!) value_pages, Tensor(c!) lengths, Tensor page_table, Tensor is_shared, "
    "Tensor? key_scale=None, Tensor? value_scale=None) -> ()",
    lambda *arguments: None,
    _run,
)


def append_to_cache(
    key: Tensor, value: Tensor, cu_seq: Tensor | None, sequence: int | None, *cache: Tensor | None
) -> None:
    """`cache` is the operator's arguments from `key_pages` on."""
    run = _operator if needs_dispatch("PagedCache.append", key, value, *cache) else _run
    run(key, value, cu_seq, sequence, *cache)


def _store(*arguments: Any) -> Tensor:
    lengths: Tensor = _native.call(_STORE, *arguments)
    increment_version(arguments[3:5])
    return lengths


_storing_operator = define(
    "store_tokens",
    "(Tensor key, Tensor value, Tensor? cu_seq, Tensor(a!) key_pages, Tensor(b!) value_pages, "
    "Tensor lengths, Tensor? page_table, Tensor? key_scale, Tensor? value_scale) -> Tensor",
    lambda *arguments: arguments[5].new_empty(arguments[5].shape),
    _store,
)


def store_tokens(*arguments: Tensor | None) -> Tensor:
    """An append to a cache that its owner keeps the books of, with tokens before heads.

    It takes the operator's arguments, and returns the advanced lengths. Without a page table,
    sequence `b` has page `b`.
    """
    run = _storing_operator if needs_dispatch("PagedCache.append", *arguments) else _store
    lengths: Tensor = run(*arguments)
    return lengths
