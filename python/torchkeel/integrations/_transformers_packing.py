"""From transformers' two ways of marking packed sequences to the arguments of `varlen_attn`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchkeel.attention._tracer import MaskMod

from ._transformers_mask import TorchkeelMask

# These mark the configuration of a vision or audio tower, some of which have a `vocab_size` too.
_KEYS_OF_TOWERS = ("vision_config", "audio_config", "encoder_config")
_SIZES_OF_MEDIA = ("image_size", "num_channels", "num_mel_bins", "conv_dim", "input_feat_size")

_DYNAMO_READS_CLOSURES = torch.__version__ >= "2.16"


class Terms(NamedTuple):
    """A mask taken apart. It keeps the pairs that all three keep."""

    window: tuple[int, int] = (-1, -1)  # As `varlen_attn` takes it.
    sequence_ids: tuple[Tensor, ...] = ()  # Each [batch, tokens], with a run for each sequence.
    others: tuple[MaskMod, ...] = ()


def terms_of(mask: TorchkeelMask) -> Terms:
    is_opaque = torch.compiler.is_dynamo_compiling() and not _DYNAMO_READS_CLOSURES
    if is_opaque or mask.offsets is not None:
        return Terms(others=(mask.keeps,))
    terms, is_token = _take_apart(mask.pattern), mask.is_token
    if is_token is None:
        return terms
    return _both(terms, Terms(others=(lambda b, h, q, k: is_token[b, k],)))


def _take_apart(function: Any) -> Terms:
    """transformers gives a mask only as nested closures. An unknown one stays as it is."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return Terms(others=(function,))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    captured = dict(zip(function.__code__.co_freevars, values, strict=True))
    maker = function.__qualname__.partition(".")[0]

    if maker == "causal_mask_function":
        return Terms(window=(-1, 0))
    if maker == "bidirectional_mask_function":
        return Terms()
    if maker == "sliding_window_overlay" and captured.get("sliding_window", 0) > 0:
        return Terms(window=(captured["sliding_window"] - 1, -1))
    if maker == "packed_sequence_mask_function" and "packed_sequence_mask" in captured:
        return Terms(sequence_ids=(captured["packed_sequence_mask"],))
    if maker == "and_masks" and "mask_functions" in captured:
        return functools.reduce(_both, map(_take_apart, captured["mask_functions"]), Terms())
    if maker == "remap_positions_for_packed_sequence" and "mask_function" in captured:
        # Positions rise by one within a packed sequence, so a window stays the same.
        terms = _take_apart(captured["mask_function"])
        if not terms.sequence_ids and not terms.others:
            return terms
    return Terms(others=(function,))


def _both(one: Terms, other: Terms) -> Terms:
    left, right = (
        max(a, b) if a < 0 or b < 0 else min(a, b)
        for a, b in zip(one.window, other.window, strict=True)
    )
    return Terms((left, right), one.sequence_ids + other.sequence_ids, one.others + other.others)


def is_described_by_boundaries(layer: nn.Module) -> bool:
    """A model hands the text's `cu_seq_lens_q` to all its layers, also those that see an image."""
    config = getattr(layer, "config", None)
    if config is None or not _is_of_a_tower(config):
        return True
    # A tower that packs its images gives its layers boundaries of its own.
    return "cu_seqlens" in inspect.signature(layer.forward).parameters


def _is_of_a_tower(config: Any) -> bool:
    if getattr(config, "is_encoder_decoder", False):  # Its decoder of text shares it.
        return False
    return (
        not hasattr(config, "vocab_size")
        or getattr(config, "base_config_key", None) in _KEYS_OF_TOWERS
        or any(hasattr(config, size) for size in _SIZES_OF_MEDIA)
    )


def with_boundaries(mask: TorchkeelMask) -> TorchkeelMask:
    """Finds the sequences that `position_ids` mark, once for all layers.

    Counting them waits for the GPU, as transformers has just done to see whether there are any. A
    graph cannot wait, so there they stay a part of the mask.
    """
    if torch.compiler.is_compiling() or not (sequence_ids := terms_of(mask).sequence_ids):
        return mask
    ids = sequence_ids[0]
    is_captured = ids.is_cuda and torch.cuda.is_current_stream_capturing()
    if mask.shape[2] == mask.shape[3] == ids.size(1) and not is_captured:
        is_first = (ids.diff(prepend=ids[:, :1] - 1) != 0).flatten()
        mask.cu_seq = nn.functional.pad(is_first, (0, 1), value=True).nonzero()[:, 0].int()
    return mask


def boundaries_with_rows(cu_seq: Tensor, batch: int, length: int) -> Tensor:
    """Also ends a sequence where each row ends. Tokens after the last boundary then form one."""
    rows = torch.arange(1, batch + 1, dtype=cu_seq.dtype, device=cu_seq.device)
    joined = torch.cat([cu_seq, rows * length])
    if batch == 1:
        return joined
    # Sorting must not hide boundaries that decrease from the kernel, which reports them.
    return torch.where((cu_seq.diff() >= 0).all(), joined.sort().values, joined)


def in_rows(cu_seq: Tensor, batch: int, length: int) -> Callable[..., tuple[Tensor, ...]]:
    """Turns the indices of `varlen_attn`, which count within a sequence, into the model's."""
    starts = cu_seq[:-1].int()
    rows = (starts // length).clamp(max=batch - 1)  # Empty sequences may start at the very end.
    columns = starts - rows * length

    def indices(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
        return rows[b].long(), h, q + columns[b], k + columns[b]

    return indices


def ids_of(cu_seq: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, dtype=cu_seq.dtype, device=cu_seq.device)
    return torch.bucketize(tokens, cu_seq, right=True, out_int32=True).view(batch, length)


def same_sequence(sequence_ids: Tensor) -> MaskMod:
    return lambda b, h, q, k: sequence_ids[b, q] == sequence_ids[b, k]
