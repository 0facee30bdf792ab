"""The operator that stores new keys and values in a paged cache."""

from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from torchkeel import _native
from torchkeel._library import define, needs_dispatch

_WRITTEN = slice(4, 7)  # The arguments key_pages, value_pages and lengths.


def _run(*arguments: Any) -> None:
    # The dispatcher omits the scales where they are None.
    _native.call(_native.ops._append_to_cache.default, *(*arguments, None, None)[:11])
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
