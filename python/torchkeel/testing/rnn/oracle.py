"""The error against the float64 step loop that a recurrent layer is allowed.

It may be twice that of a plain baseline, plus a few ulps. The baseline rounds the operands and
results of its matrix products to the format under test, and does the rest in float32.
"""

import math

from torch import Tensor

from torchkeel.testing.rnn.reference import FORMATS, PRODUCTS, Inputs, Results, evaluate
from torchkeel.testing.tolerance import BASELINE_FACTOR, ULPS, Mismatch, rms, share_of_tolerance

# The gap from 1 to the next number, in the operands of each format and in its sums.
_EPSILONS = {
    "float64": (2.0**-52, 2.0**-52),
    "ieee": (2.0**-23, 2.0**-23),
    "tf32x3": (2.0**-21, 2.0**-23),
    "tf32": (2.0**-10, 2.0**-23),
    "float16": (2.0**-10, 2.0**-23),
    "bfloat16": (2.0**-7, 2.0**-23),
}


class Oracle:
    """The exact results for some inputs of about unit scale, and their tolerance in each format."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._baselines: dict[str, Results] = {}
        self.exact = evaluate(inputs)

    def check(self, results: Results, format_: str) -> float:
        """The largest error as a share of its tolerance. Raises Mismatch if that is over 1."""
        return max(self._check(name, actual, format_) for name, actual in results.items())

    def relative_errors(self, results: Results) -> dict[str, float]:
        """Root mean squares, which unlike the largest error hardly vary with the inputs."""
        return {
            name: _root_mean_square(actual.double() - self.exact[name]) / scale
            for name, actual in results.items()
            if (scale := _root_mean_square(self.exact[name])) > 0
        }

    def relative_limits(self, format_: str) -> dict[str, float]:
        """The most that `relative_errors` may be."""
        return {
            name: BASELINE_FACTOR * error + ULPS * self._summation_error(name, format_)
            for name, error in self.relative_errors(self.baseline(format_)).items()
        }

    def baseline(self, format_: str) -> Results:
        if format_ == "float64":
            return self.exact
        if format_ not in self._baselines:
            results = evaluate(self._inputs, dict.fromkeys(PRODUCTS, FORMATS[format_]))
            self._baselines[format_] = {k: FORMATS[format_].result(x) for k, x in results.items()}
        return self._baselines[format_]

    def _check(self, name: str, actual: Tensor, format_: str) -> float:
        exact = self.exact[name]
        if actual.shape != exact.shape or actual.dtype != self._inputs.input.dtype:
            raise Mismatch(
                f"{name} is {actual.dtype} {list(actual.shape)}, not "
                f"{self._inputs.input.dtype} {list(exact.shape)}"
            )
        if exact.numel() == 0:
            return 0
        return share_of_tolerance(name, actual, exact, self._tolerance(name, format_))

    def _tolerance(self, name: str, format_: str) -> Tensor:
        exact = self.exact[name]
        operand_epsilon, sum_epsilon = _EPSILONS[format_]
        # An element near zero is a sum of terms that cancel, and has their error.
        scale = exact.abs().clamp(min=_root_mean_square(exact))
        ulp = scale * (operand_epsilon + self._summation_error(name, format_))
        ulp += sum_epsilon  # Of a gate, whose scale is 1 however small the result.
        baseline_error = (self.baseline(format_)[name] - exact).abs().max()
        return BASELINE_FACTOR * baseline_error + ULPS * ulp

    def _summation_error(self, name: str, format_: str) -> float:
        """A random walk of roundings along the longest sum behind a result."""
        terms = max(max(weight.shape) for weight in self._inputs.weights.values())
        if name.removeprefix("grad ") in self._inputs.weights:
            terms = max(terms, self._inputs.input.shape[:2].numel())
        return math.sqrt(terms) * _EPSILONS[format_][1]


def _root_mean_square(x: Tensor) -> float:
    return float(rms(x)) if x.numel() else 0
