"""From transformers' two ways of marking packed sequences to the arguments of `varlen_attn`."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torchkeel.attention import and_masks, mods, noop_mask
from torchkeel.attention._block_lists import FULL, PARTIAL
from torchkeel.attention._preparation import prepare
from torchkeel.attention._tracer import MaskMod, ScoreMod

from ._transformers_terms import Terms

# These mark the configuration of a vision or audio tower, some of which have a `vocab_size` too.
_KEYS_OF_TOWERS = ("vision_config", "audio_config", "encoder_config")
_SIZES_OF_MEDIA = ("image_size", "num_channels", "num_mel_bins", "conv_dim", "input_feat_size")


def is_described_by_boundaries(layer: nn.Module) -> bool:
    """A model hands the text's `cu_seq_lens_q` to all its layers, also those that see an image."""
    config = getattr(layer, "config", None)
    # Whisper's decoder shares its encoder's configuration, also where it runs alone.
    if config is None or getattr(layer, "is_decoder", False) or not _is_of_a_tower(config):
        return True
    # A tower that packs its images gives its layers boundaries of its own.
    return "cu_seqlens" in inspect.signature(layer.forward).parameters


def _is_of_a_tower(config: Any) -> bool:
    if getattr(config, "is_encoder_decoder", False):  # Its decoder of text shares it.
        return False
    return not hasattr(config, "vocab_size") or is_of_media(config)


def is_of_media(config: Any) -> bool:
    return getattr(config, "base_config_key", None) in _KEYS_OF_TOWERS or any(
        hasattr(config, size) for size in _SIZES_OF_MEDIA
    )


def is_in_graph(device: torch.device | str) -> bool:
    """Whether the host cannot read a tensor, because a graph is being compiled or captured."""
    if torch.compiler.is_compiling():
        return True
    return torch.device(device).type == "cuda" and torch.cuda.is_current_stream_capturing()


def cuts_of(ids: Tensor, come_in_runs: bool) -> tuple[Tensor, bool]:
    """Where sequences start, with the rows end to end, and whether that says all that `ids` do.

    A model's own ids need not come in runs, so a row is cut only where no id lies on both sides.
    """
    is_cut = ids.cummax(1).values[:, :-1] < ids.flip(1).cummin(1).values.flip(1)[:, 1:]
    is_first = nn.functional.pad(is_cut, (1, 0), value=True).flatten()
    if is_in_graph(ids.device):
        # Each token may be a sequence. The boundaries that are left over lie at the end.
        numbers = torch.arange(1, is_first.numel() + 2, device=ids.device)
        return torch.searchsorted(is_first.cumsum(0), numbers).int(), come_in_runs
    # This waits for the GPU, as transformers has just done to see whether there are sequences.
    cu_seq = nn.functional.pad(is_first, (0, 1), value=True).nonzero()[:, 0].int()
    return cu_seq, come_in_runs or torch.equal(is_cut, ids.diff() != 0)


def repeated(cu_seq: Tensor, batch: int) -> Tensor:
    """The boundaries of `batch` rows that are all like the one of `cu_seq`."""
    firsts = torch.arange(batch, dtype=cu_seq.dtype, device=cu_seq.device) * cu_seq[-1]
    return torch.cat([cu_seq[:1], (firsts[:, None] + cu_seq[1:]).flatten()])


def boundaries_with_rows(cu_seq: Tensor, states: Tensor) -> Tensor:
    """Also ends a sequence where each row ends. Tokens after the last boundary then form one."""
    cu_seq, (batch, _, length, _) = cu_seq.to(states.device), states.shape
    rows = torch.arange(1, batch + 1, dtype=cu_seq.dtype, device=cu_seq.device)
    joined = torch.cat([cu_seq, rows * length])
    if batch == 1:
        return joined
    # Sorting must not hide boundaries that decrease from the kernel, which reports them.
    return torch.where((cu_seq.diff() >= 0).all(), joined.sort().values, joined)


def modifications(
    terms: Terms,
    score_mod: ScoreMod | None,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    batch: int,
    length: int,
) -> dict[str, Any]:
    """For `varlen_attn`, whose indices count within a sequence. The model's count within a row."""
    masks: list[MaskMod] = [*terms.others, *map(mods.documents, terms.sequence_ids)]
    if not masks and score_mod is None:
        return {}
    rows = (cu_seq_q[:-1].int() // length).clamp(max=batch - 1)  # Empty ones may start at the end.
    queries = cu_seq_q[:-1].int() - rows * length
    keys = queries if cu_seq_k is cu_seq_q else cu_seq_k[:-1].int() - rows * length
    keeps = and_masks(*masks)

    def in_row(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
        return rows[b].long(), h, q + queries[b], k + keys[b]

    found: dict[str, Any] = {}
    if masks:
        found["mask_mod"] = lambda b, h, q, k: keeps(*in_row(b, h, q, k))
    if score_mod is not None:
        found["score_mod"] = lambda score, b, h, q, k: score_mod(score, *in_row(b, h, q, k))
    return found


def as_function(block_mask: Any, query: Tensor, key: Tensor, value: Tensor) -> MaskMod:
    """What a block mask keeps, since `varlen_attn` takes none."""
    traced, arguments = prepare(query, key, value, None, block_mask, None, None, True)
    partly, (states, query_block, key_block) = traced.mask or noop_mask, arguments[4:]
    if states is None:
        return partly
    states = states.expand(*query.shape[:2], -1, -1)

    def keeps(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        state = states[b, h, q // query_block, k // key_block]
        kept: Tensor = (state == FULL) | ((state == PARTIAL) & partly(b, h, q, k))
        return kept

    return keeps
