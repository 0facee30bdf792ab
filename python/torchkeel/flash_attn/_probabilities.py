"""The third result of `return_attn_probs` under dropout, which shows tests what was dropped.

The kernels store no weights, so plain torch computes them again, a few sequences at a time.
"""

import math

import torch
from torch import Tensor

from torchkeel._arguments import checked_size

from ._modifications import modifications
from ._options import Options

_PAIRS_AT_ONCE = 2**24  # The random numbers take about 100 bytes for each.
_WORD = 2**32 - 1
_PHILOX_ROUNDS = 7
_PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def packed_probabilities(
    options: Options,
    q: Tensor,
    k: Tensor,
    scale: float,
    seed: Tensor,
    starts: tuple[Tensor, Tensor],
    counts: tuple[Tensor, Tensor],
    longest: tuple[int | None, int | None],
) -> Tensor:
    """Each pair of arguments is for the queries and for the keys."""
    q = _padded(q, starts[0], checked_size(options.op, "max_seqlen_q", longest[0]))
    k = _padded(k, starts[1], checked_size(options.op, "max_seqlen_k", longest[1]))
    return signed_probabilities(options, q, k, scale, seed, counts)


@torch.no_grad()
def signed_probabilities(
    options: Options,
    q: Tensor,
    k: Tensor,
    scale: float,
    seed: Tensor,
    counts: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Each row's weights as shares of its greatest, negative where dropout has zeroed them."""
    if options.score_mod is not None or options.mask_mod is not None:
        raise NotImplementedError(
            f"{options.op}: return_attn_probs with dropout takes neither score_mod nor mask_mod. "
            "For the LSE alone, pass return_softmax_lse=True"
        )
    (batch, queries, heads, _), (_, keys, key_heads, _) = q.shape, k.shape
    result = q.new_zeros(batch, heads, queries, keys)
    if result.numel() == 0:
        return result
    b, h, rows, columns = (torch.arange(size, device=q.device) for size in result.shape)
    query_counts, key_counts = counts or (torch.full_like(b, queries), torch.full_like(b, keys))
    score_mod, mask_mod, _ = modifications(options, options.window, key_counts - query_counts)
    step = max(_PAIRS_AT_ONCE // result[0].numel(), 1)
    for part in [slice(first, first + step) for first in range(0, batch, step)]:
        sequences = b[part, None, None, None]
        pair = sequences, h[:, None, None], rows[:, None], columns
        repeated = k[part].float().repeat_interleave(heads // key_heads, 2)
        with torch.autocast(q.device.type, enabled=False):
            scores = scale * torch.einsum("bqhd,bkhd->bhqk", q[part].float(), repeated)
        scores = scores if score_mod is None else score_mod(scores, *pair)
        kept = (rows[:, None] < query_counts[sequences]) & (columns < key_counts[sequences])
        kept = kept if mask_mod is None else kept & mask_mod(*pair)
        scores = scores.masked_fill(~kept, -math.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp().masked_fill(~kept, 0)
        result[part] = torch.where(_survives(seed, options.dropout_p, *pair), weights, -weights)
    return result


def _padded(packed: Tensor, starts: Tensor, length: int) -> Tensor:
    """`[sequences, length, ...]`. The rows past a sequence's end hold other tokens, or zeros."""
    rows = starts[:-1, None] + torch.arange(length, device=packed.device)
    return torch.nn.functional.pad(packed, (0, 0, 0, 0, 0, 1))[rows.clamp(0, packed.size(0))]


def _survives(seed: Tensor, dropout_p: float, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The mask of src/attention/dropout.h."""
    words = [q & ~8, k & ~8, h, b]
    for step in range(_PHILOX_ROUNDS):
        low, high = (seed[i] + step * _PHILOX_KEY_STEPS[i] for i in range(2))
        first, second = words[0] * _PHILOX_MULTIPLIERS[0], words[2] * _PHILOX_MULTIPLIERS[1]
        words = [(second >> 32) ^ words[1] ^ low, second, (first >> 32) ^ words[3] ^ high, first]
        words = [word & _WORD for word in words]
    upper, lower = (torch.where(k & 8 == 0, words[i], words[i + 1]) for i in (0, 2))
    return torch.where(q & 8 == 0, upper, lower) >= round(dropout_p * 2**32)
