"""From the operands that flash-attn takes to those of the kernels: dtypes, scales and `qv`."""

import torch
from torch import Tensor

from torchkeel._internals import share_memory
from torchkeel._library import autocast_dtype, needs_dispatch, needs_grad
from torchkeel.attention._scales import FLOAT8

from ._checks import wrong_layout
from ._options import Options


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As in flash-attn, operands that share a 16-bit dtype keep it."""
    dtype = autocast_dtype(q)
    if dtype is None or q.dtype == k.dtype == v.dtype != torch.float32:
        return q, k, v
    return q.to(dtype), k.to(dtype), v.to(dtype)


def query_for_cache(q: Tensor, cache: Tensor) -> Tensor:
    """A cache is never cast, since that would cost more than the attention."""
    if q.dtype in FLOAT8 and cache.dtype in FLOAT8:
        return q.bfloat16()  # It is exact, and is also the dtype of FlashAttention-3's output.
    dtype = autocast_dtype(q)
    return q if dtype is None else q.to(dtype if cache.dtype in FLOAT8 else cache.dtype)


def scales_of(options: Options) -> tuple[Tensor | None, Tensor | None]:
    """Those of float8 keys and values. In a score, the query's scale can join the key's."""
    of_query, of_keys, of_values = options.descales
    if of_query is None:
        return of_keys, of_values
    return of_query if of_keys is None else of_query * of_keys, of_values


def with_qv(options: Options, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Operands whose scores have the term `qv @ v.mT` too. The value is a view of the key."""
    if options.qv is None:
        return q, k, v
    if k.shape[:-1] != v.shape[:-1]:
        raise wrong_layout(options.op, "v", v, (*k.shape[:-1], "value_dim"))
    if _are_one_latent(k, v):
        key = v.as_strided((*v.shape[:-1], v.size(-1) + k.size(-1)), v.stride())
    else:
        key = torch.cat([v, k], -1)
    return torch.cat([options.qv.to(q.dtype), q], -1), key, key[..., : v.size(-1)]


def _are_one_latent(k: Tensor, v: Tensor) -> bool:
    """Whether each key follows its value in memory, as servers lay out a latent cache."""
    if needs_dispatch(None, k, v) or needs_grad(k, v) or not share_memory(k, v):
        return False
    are_alike = k.dtype == v.dtype and k.stride() == v.stride() and v.stride(-1) == 1
    return are_alike and bool(k.storage_offset() == v.storage_offset() + v.size(-1))
