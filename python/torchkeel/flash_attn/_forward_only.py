"""Calls on a cache have no gradients, but flash-attn makes them while grad mode is on."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor


def forward_only(op: str, run: Callable[[], Any], *tensors: Tensor | None) -> Any:
    """`run()` without grad mode. A backward pass from its results to `tensors` raises."""
    refusal = f"{op}: there are no gradients through a cache of keys and values"
    if torch.compiler.is_compiling():  # The compiler would trace the backward pass at once.
        raise NotImplementedError(f"{refusal}. Call it under torch.no_grad()")
    return _Refusal.apply(refusal, run, *tensors)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, refusal: str, run: Callable[[], Any], *tensors: Tensor | None) -> Any:
        ctx.refusal = refusal
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(ctx.refusal)
