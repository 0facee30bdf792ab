"""Attention's results had each head one more key, with a learned score and no value."""

import torch
from torch import Tensor


def with_sinks(
    output: Tensor, lse: Tensor, logits: Tensor, wants_lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`output` is `[..., heads, queries, value_dim]`, and `logits` has one score for each head."""
    logits = logits.float().unsqueeze(-1)
    # A row with no kept pair has an LSE of -inf, which a logit of -inf would turn into NaN.
    lse = lse.clamp(min=torch.finfo(lse.dtype).min)
    output = (output * torch.sigmoid(lse - logits).unsqueeze(-1)).to(output.dtype)
    return output, torch.logaddexp(lse, logits) if wants_lse else None
