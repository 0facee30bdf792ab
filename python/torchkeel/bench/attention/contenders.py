"""torchkeel's ways to run each problem. Masks and pages are built here, outside the timing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkeel import attention, flash_attn
from torchkeel.bench import bandwidth
from torchkeel.bench.attention.problems import Dense, Packed, Published
from torchkeel.bench.case import Contender, Json, Run

_REFUSAL = r"^(NotImplemented|Value)Error: (\w+_attention|create_block_mask|decode|\w+_attn\w*): "
_CAUSAL: Json = {"window_size": (-1, 0), "enable_gqa": True}


def ours(name: str, make: Callable[..., Run], *arguments: object) -> Contender:
    """`make` is called with `arguments` and then the problem."""
    return Contender(name, functools.partial(make, *arguments), _REFUSAL)


def with_mask_mod(problem: Dense) -> Run:
    mods: Json = {"score_mod": problem.workload.score_mod, "mask_mod": problem.workload.mask_mod}
    return problem.run(functools.partial(attention.flex_attention, **mods))


def with_block_mask(problem: Dense) -> Run:
    settings, workload, mask = problem.settings, problem.workload, None
    if workload.mask_mod is not None:
        batch = settings.batch if workload.mask_reads_batch else None
        heads = settings.heads if workload.mask_reads_head else None
        mask = attention.create_block_mask(
            workload.mask_mod, batch, heads, settings.length, settings.length, settings.device
        )
    mods: Json = {"score_mod": workload.score_mod, "block_mask": mask}
    return problem.run(functools.partial(attention.flex_attention, **mods))


def as_flash_attn(problem: Dense) -> Run:
    attend = functools.partial(flash_attn.flash_attn_func, causal=problem.is_causal)
    return problem.run(attend, by_token=True)


def as_sdpa(problem: Dense | Published) -> Run:
    attend = attention.scaled_dot_product_attention
    if isinstance(problem, Published):
        return problem.through(attend)
    return problem.run(functools.partial(attend, is_causal=problem.is_causal))


def packed(problem: Packed) -> Run:
    packing = problem.query_starts, problem.key_starts, *problem.longest
    return problem.run(lambda q, k, v: attention.varlen_attn(q, k, v, *packing, **_CAUSAL))


def repeated(times: int, make: Callable[[Any], Run], problem: Dense | Packed) -> Run:
    run = make(problem)
    return run._replace(calls=[*run.calls] * times)


def paged(page_size: int, problem: Packed) -> Run:
    prefill = _paged_prefill(problem, page_size, len(problem.key_lengths))
    return Run([prefill] * bandwidth.LAPS, problem.check)


def prefill_then_decode(page_size: int, problem: Packed) -> Run:
    """The first sequence has a chunk of queries, and each of the others has one."""
    prefill, decode = _paged_prefill(problem, page_size, 1), _paged_decode(problem, page_size, 1)
    calls = [lambda: (prefill(), decode())] * bandwidth.LAPS
    return Run(calls, lambda outputs: problem.check(torch.cat(outputs)))


def decoding(page_size: int | None, problem: Packed) -> Run:
    query, *cache = problem.inputs[:3]
    if page_size:
        decode = _paged_decode(problem, page_size, 0)
    else:
        key, value = (_by_head(x.view(len(query), -1, *x.shape[1:])) for x in cache)
        decode = _decode(query, key, value, problem.key_lengths, None)
    sizes = len(query), query.size(1), cache[0].size(1), problem.longest[1]
    shape = dict(zip(("batch", "heads", "key_heads", "keys"), sizes, strict=True))
    return bandwidth.moving(cache, [decode], lambda x: {**problem.check(x), "shape": shape})


def small_cache(is_float8: bool, problem: Packed) -> Run:
    """A value that is narrower than its key is a view of it."""
    *pools, table = problem.pages(64)
    key, value = (_by_head(x).to(torch.float8_e4m3fn if is_float8 else x.dtype) for x in pools)
    read = [key] if value.size(3) < key.size(3) else [key, value]
    query = _by_head(torch.unflatten(problem.inputs.query, 0, (len(table), -1)))
    operands = query, key, read[-1][..., : value.size(3)], problem.key_lengths
    decode = functools.partial(attention.decode, *operands, page_table=table)
    work = 2e-6 * query[..., 0].numel() * problem.longest[1] * (key.size(3) + value.size(3))
    run = bandwidth.moving(read, [decode], lambda x: problem.check(_by_head(x).flatten(0, 1)))
    return run._replace(figures=lambda x: run.figures(x) | {"tflops": work / x["microseconds"]})  # type: ignore[misc]


def _paged_prefill(problem: Packed, page_size: int, sequences: int) -> Callable[[], Tensor]:
    """Of the first `sequences`."""
    keys, values, table = problem.pages(page_size)
    starts, lengths = problem.query_starts[: sequences + 1], problem.key_lengths[:sequences]
    query = problem.inputs.query[: int(starts[-1])]
    options = {"seqused_k": lengths, "block_table": table[:sequences], **_CAUSAL}
    arguments = query, keys, values, starts, None, *problem.longest
    return functools.partial(attention.varlen_attn, *arguments, **options)


def _paged_decode(problem: Packed, page_size: int, first: int) -> Callable[[], Tensor]:
    """Of the sequences from `first` on."""
    keys, values, table = problem.pages(page_size)
    query, lengths = problem.inputs.query[int(problem.query_starts[first]) :], problem.key_lengths
    return _decode(query, _by_head(keys), _by_head(values), lengths[first:], table[first:])


def _decode(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor, table: Tensor | None
) -> Callable[[], Any]:
    query = query.unsqueeze(2)
    return lambda: attention.decode(query, key, value, lengths, page_table=table).squeeze(2)


def _by_head(cache: Tensor) -> Tensor:
    """In `decode`'s own layout."""
    return cache.transpose(1, 2).contiguous()
