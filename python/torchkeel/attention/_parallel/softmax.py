"""Merges attention over parts of the keys into attention over all of them."""

import torch
from torch import Tensor


class RunningSoftmax:
    """Keeps each row's LSE as `reference + log_sum`, so that large scores lose no precision."""

    def __init__(self, output: Tensor, lse: Tensor, residual: Tensor) -> None:
        self._output = output.float()
        self._reference = lse
        self._log_sum = residual

    def add(self, output: Tensor, lse: Tensor, residual: Tensor) -> None:
        reference = torch.maximum(self._reference, lse)
        # A row with no pair so far has a reference of -inf, and is weighed as if both were equal.
        is_empty = reference.isneginf()
        old = (self._reference - reference).masked_fill_(is_empty, 0) + self._log_sum
        new = (lse - reference).masked_fill_(is_empty, 0) + residual
        self._reference, self._log_sum = reference, torch.logaddexp(old, new)
        self._output.mul_((old - self._log_sum).exp_().unsqueeze(-1))
        self._output.addcmul_(output, (new - self._log_sum).exp_().unsqueeze(-1))

    def results(self) -> tuple[Tensor, Tensor, Tensor]:
        """The float32 output, the LSE and what rounding the LSE lost, as a kernel gives them."""
        lse = self._reference + self._log_sum
        residual = (self._reference - lse + self._log_sum).masked_fill_(lse.isneginf(), 0)
        return self._output, lse, residual
