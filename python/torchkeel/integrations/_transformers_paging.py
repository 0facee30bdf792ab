"""transformers' continuous batching, which is what `generate_batch` runs.

A step's tokens arrive packed in one row. If every request is decoding, a layer gets a block table,
and reads the pages where they lie. Otherwise transformers gathers each request's keys for it.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

from torchkeel.attention import AuxRequest, varlen_attn
from torchkeel.attention._append import store_tokens
from torchkeel.attention._tracer import ScoreMod

from ._transformers_mask import NAME, PREFIX

_FULL, _SLIDING = "full_attention", "sliding_attention"
# In transformers 5.27 and in 5.17.
_TABLE_CHECKS = ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available")


@functools.cache
def allow_continuous_batching() -> None:
    """transformers knows by name which implementations can do it, and with which features."""
    _answer_for_ours(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_attention, 1)
    # That turns on CUDA graphs, and preparing a step while the one before it runs.
    _answer_for_ours(initialization, "is_flash_attention_requested", lambda *_, **__: True, 0)
    for name in _TABLE_CHECKS:
        _answer_for_ours(initialization, name, _check_block_table, 0)


def _answer_for_ours(owner: Any, name: str, answer: Callable[..., Any], place: int) -> None:
    """Replaces a function for calls whose argument at `place`, a model or a config, uses ours."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def choose(*arguments: Any, **options: Any) -> Any:
        subject = arguments[place] if place < len(arguments) else None
        chosen = getattr(getattr(subject, "config", subject), "_attn_implementation", None)
        return (answer if chosen == NAME else original)(*arguments, **options)

    setattr(owner, name, choose)


def _keep_attention(*arguments: Any, **options: Any) -> None:
    pass


def _check_block_table(config: Any, batching: Any, is_requested: bool) -> None:
    """Only the pages of plain, full attention can be read through a table."""
    kinds = {_kind_of(config, layer) for layer in range(config.num_hidden_layers)}
    if kinds != {_FULL} or getattr(config, "kv_lora_rank", None):
        batching.max_blocks_per_request = 0


def _kind_of(config: Any, layer: int) -> str:
    if kinds := getattr(config, "layer_types", None):
        return str(kinds[layer])
    return _FULL if getattr(config, "sliding_window", None) is None else _SLIDING


def attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | dict[str, Tensor],
    scale: float | None,
    score_mod: ScoreMod | None,
    wants_lse: bool,
    options: dict[str, Any],
) -> Any:
    """Stores the step's keys and values, and gives the results of `varlen_attn`."""
    config: Any = layer.config
    index: Any = layer.layer_idx
    kind = _kind_of(config, index)
    if kind not in (_FULL, _SLIDING):
        raise NotImplementedError(f"{PREFIX}: continuous batching takes no layer of type {kind}")
    if isinstance(cu_seq_k, dict):
        cu_seq_k = cu_seq_k[kind]
    table, pools = options.get("block_table"), (options.get("k_cache"), options.get("v_cache"))
    cache = options.get("cache")  # Later versions of transformers have consulted it by now.
    if cache is not None and table is not None:
        group, place = cache.layer_index_to_group_indices[index]
        rows = cache.key_cache[place], cache.value_cache[place]
        table, pools = table[group], [x.unflatten(0, (-1, cache.block_size)) for x in rows]  # type: ignore[assignment]

    if cache is not None and table is None:
        key, value = cache.update(key, value, index, options["read_index"], options["write_index"])
    else:
        key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if table is not None:
        key, value = _store(key, value, pools, table, cu_seq_q, cu_seq_k)
    return varlen_attn(
        *(query[0].transpose(0, 1), key, value, cu_seq_q, cu_seq_k),
        return_aux=AuxRequest(lse=True) if wants_lse else None,
        scale=scale,
        window_size=(config.sliding_window - 1 if kind == _SLIDING else -1, 0),
        enable_gqa=True,
        score_mod=score_mod,
        block_table=table,
    )


def _store(
    key: Tensor, value: Tensor, pools: Any, table: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor
) -> Any:
    """Writes the new tokens at the ends of their sequences, and returns the pools."""
    lengths = (cu_seq_k - cu_seq_q).diff()
    store_tokens(key, value, cu_seq_q, *pools, lengths, table, None, None)
    return pools
