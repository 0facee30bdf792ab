"""`gae` and its peer, a loop over steps."""

import torch
from torch import Tensor

from torchkeel import rnn
from torchkeel.bench.case import Json, Run
from torchkeel.bench.rnn.contenders import RESET_RATE
from torchkeel.testing.rnn.layers import Shape
from torchkeel.testing.tolerance import rms, share_beside_baseline

GAMMA, LAMBDA = 0.99, 0.95


def gae_loop(
    gamma: float,
    lmbda: float,
    value: Tensor,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
) -> tuple[Tensor, Tensor]:
    """All but the recursion is outside the loop, which so has one operation a step."""
    errors = (reward + gamma * next_value.masked_fill(terminated, 0) - value).unbind(-2)
    decays = ((~done).to(value.dtype) * (gamma * lmbda)).unbind(-2)
    backwards = [errors[-1]]
    for error, decay in zip(errors[-2::-1], decays[-2::-1], strict=True):
        backwards.append(torch.addcmul(error, decay, backwards[-1]))
    advantage = torch.stack(backwards[::-1], -2)
    return advantage, advantage + value


class Problem:
    def __init__(self, shape: Shape, device: str) -> None:
        generator = torch.Generator().manual_seed(0)
        size = shape.batch, shape.steps, 1
        draw = torch.rand(size, generator=generator).to(device)
        self._arguments = (
            *(torch.randn(size, generator=generator).to(device) for _ in range(3)),
            draw < RESET_RATE,
            draw < RESET_RATE / 2,
        )

    def run(self, name: str, calls: int) -> Run:
        function = rnn.gae if name == "gae" else gae_loop
        return Run([lambda: function(GAMMA, LAMBDA, *self._arguments)] * calls, self._check)

    def _check(self, results: tuple[Tensor, Tensor]) -> Json:
        widened = (x.double() if x.is_floating_point() else x for x in self._arguments)
        exact = torch.stack(gae_loop(GAMMA, LAMBDA, *widened))
        baseline = torch.stack(gae_loop(GAMMA, LAMBDA, *self._arguments))
        ulp = torch.finfo(torch.float32).eps * exact.abs().max()
        actual = torch.stack(results)
        share = share_beside_baseline("estimates", actual, exact, baseline, ulp)
        error = float(rms(actual - exact) / rms(exact))
        return {"share_of_tolerance": share, "relative_error": error}
