"""The shortest way to the kernels, for the calls that the layers of most models make.

Such a call is plain, wants only the output, and has no block mask, dropout, packed sequences or
trainable capture. A small model waits for the host, and each of those options would cost it time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel import _native
from torchkeel._internals import is_deterministic, plain_apply
from torchkeel._library import needs_dispatch, needs_grad

from ._autograd import attend_traced, needs_backward_operator, saveable
from ._eager import rename
from ._operators import Inputs, dispatch_backward
from ._tracer import trace

# Which tensors are `[batch, tokens, heads, dimension]`. As in bindings/torch/attention.cpp.
HEADS_FIRST, TOKENS_FIRST, OUTPUT_TOKENS_FIRST = range(3)

_FORWARD = _native.kernel("_dense_attention")
_OUTPUT_ALONE = _native.kernel("_dense_attention_output")
_BACKWARD = _native.kernel("_dense_attention_backward")


def attend_dense(
    caller: str,
    mods: Sequence[Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    layout: int = HEADS_FIRST,
) -> Tensor:
    """For operands that need no dispatch. Errors name the public function `caller`."""
    try:
        program, captures = trace(mods, query.device)
        if not captures or not (needs_dispatch(None, *captures) or needs_grad(*captures)):
            return run_dense(program, captures, query, key, value, scale, layout)
        inputs = Inputs(query, key, value, scale, tokens_first=layout == TOKENS_FIRST)
        output = attend_traced(program, captures, 1, *inputs)[0]
        return output.transpose(1, 2).contiguous() if layout == OUTPUT_TOKENS_FIRST else output
    except Exception as error:
        rename(error, caller)
        raise


def run_dense(
    program: str,
    captures: list[Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    layout: int,
) -> Tensor:
    """The same, with a traced program whose captures need neither dispatch nor a gradient."""
    is_trained = query.requires_grad or key.requires_grad or value.requires_grad
    output: Tensor = (
        _apply((query, key, value), (program, captures, scale, layout))
        if is_trained and torch.is_grad_enabled()
        else _native.call(_OUTPUT_ALONE, program, captures, query, key, value, scale, layout, False)
    )
    return output


class _DenseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, call: Any) -> Tensor:
        program, captures, scale, layout = call
        results: tuple[Tensor, Tensor] = _native.call(
            _FORWARD, program, captures, query, key, value, scale, layout, is_deterministic()
        )
        ctx.call = program, scale, layout
        ctx.save_for_backward(*results, query, key, value, *map(saveable, captures))
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        program, scale, layout = ctx.call
        output, statistics, query, key, value, *captures = saved = ctx.saved_tensors
        if not needs_backward_operator(grad_output, None, *saved):
            call = program, captures, query, key, value, scale, layout, is_deterministic()
            return *_native.call(_BACKWARD, output, statistics, grad_output, *call), None
        if layout == OUTPUT_TOKENS_FIRST:
            output, grad_output = output.transpose(1, 2), grad_output.transpose(1, 2)
        inputs = Inputs(query, key, value, scale, tokens_first=layout == TOKENS_FIRST)
        upstream = output, statistics[0], [statistics[1]], grad_output, None
        return *dispatch_backward(program, captures, inputs, upstream, []), None


_apply = plain_apply(_DenseAttention)
