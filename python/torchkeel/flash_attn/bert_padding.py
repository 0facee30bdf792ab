"""Between padded batches and packed sequences, as in `flash_attn.bert_padding`.

The two `unpad` functions wait for a GPU, since the shapes of their results depend on the mask.
"""

import torch
from torch import Tensor

from torchkeel._arguments import require_tensor

from ._checks import wrong_layout

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows `input[indices]`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows `input[indices]`, and `input` itself."""
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, but for those at `indices`, which are `values`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: from `[tokens, ...]` to `[batch, seqlen, ...]`, padded with zeros."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return torch.unflatten(padded, 0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of a padded batch end to end.

    Args:
        hidden_states: `[batch, seqlen, ...]`.
        attention_mask: `[batch, seqlen]`, nonzero for a token and zero for padding.
        unused_mask: Like `attention_mask`, for places to keep although they hold no token.

    Returns:
        The packed rows, their indices in the flattened batch, `cu_seqlens`, the greatest length,
        and how many of each sequence's rows are tokens.
    """
    is_kept = is_token = (
        _checked("unpad_input", "attention_mask", attention_mask, hidden_states) != 0
    )
    if unused_mask is not None:
        is_kept = is_token | (
            _checked("unpad_input", "unused_mask", unused_mask, hidden_states) != 0
        )
    return *_packed(hidden_states, is_kept, is_kept.sum(1)), is_token.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input`, without its last result, for rows that each hold several sequences.

    A row of `attention_mask_in_length` lists the lengths of that row's sequences, and then zeros.
    """
    op = "unpad_input_for_concatenated_sequences"
    lengths = _checked(op, "attention_mask_in_length", attention_mask_in_length, hidden_states)
    totals, seqlen = lengths.sum(1, keepdim=True), lengths.size(1)
    if (lengths < 0).any() or (totals > seqlen).any():
        raise ValueError(
            f"{op}: a row's lengths must be at least 0 and add up to at most {seqlen}, got a least "
            f"length of {int(lengths.min())} and a greatest sum of {int(totals.max())}"
        )
    is_token = torch.arange(seqlen, device=lengths.device) < totals
    return _packed(hidden_states, is_token, lengths[lengths != 0])


def _packed(states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero().flatten()
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    rows = index_first_axis(states.flatten(0, 1), indices)
    return rows, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max().item())


def _checked(op: str, name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    require_tensor(op, "hidden_states", hidden_states)
    require_tensor(op, name, mask)
    if mask.dim() != 2 or mask.shape != hidden_states.shape[:2]:
        raise wrong_layout(op, name, mask, tuple(hidden_states.shape[:2]))
    return mask
