"""The library's own answer to which back end serves a device."""

import torch

from torchkeel.attention import explain


def attention_backend(device: str) -> str:
    """Raises the reason if there is none. It compiles nothing."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    sample = torch.empty(1, 1, 1, 64, dtype=dtype, device=device)
    return explain(sample, sample, sample).backend
