"""Each library's way to apply a weight. Quantising and packing happen here, outside the timing."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchkeel import sparse
from torchkeel.bench import timing
from torchkeel.bench.sparse import workloads
from torchkeel.bench.sparse.oracle import Operands, Oracle, dense_fp8
from torchkeel.bench.sparse.workloads import Case, Settings
from torchkeel.bench.tolerance import Mismatch

CHECKED_TOKENS = 256  # About this many rows of a larger output are compared with float64.
CUSPARSELT_TOKENS = 16  # It takes only multiples of this.
MAX_ALGORITHMS = 64
MAX_REFUSALS = 3  # cuSPARSELt does not say how many algorithms it has, but refuses further ids.

Apply = Callable[[], Tensor]


class Contender(NamedTuple):
    calls: list[Apply]  # One for each copy of the weight.
    check: Callable[[Tensor], float]  # As Oracle.check.
    note: str | None = None


class Problem:
    """One case's tensors, which all the contenders share."""

    def __init__(self, case: Case, settings: Settings) -> None:
        shape, tokens = case
        self.key = case, settings
        self.device, self.dtype = settings.device, settings.dtype
        self.input = workloads.random_input(tokens, shape.in_features, settings)
        self.weight = workloads.random_weight(shape, settings)
        self.quantized = Operands(
            *sparse.quantize_rows(self.input), *sparse.quantize_rows(self.weight)
        )
        # An odd step meets every position within a tile. The last token is always among them.
        step = (tokens // CHECKED_TOKENS) | 1
        self._checked = slice((tokens - 1) % step, None, step)
        self.oracle = Oracle(self.quantized, self._checked)

    def check_unscaled(self, input: Tensor, weight: Tensor) -> Callable[[Tensor], float]:
        """For a peer that applies no scales, and that may accumulate as it likes."""
        ones = functools.partial(torch.ones, device=self.device)
        oracle = Oracle(Operands(input, ones(len(input)), weight, ones(len(weight))), self._checked)
        return functools.partial(oracle.check_against_bound, fast_accum=True)

    def turn(self, calls: Sequence[Apply], most: int) -> list[Apply]:
        """Whole laps of `calls`: `most` calls to hide a graph's launch, fewer if each is long."""
        operations = 2 * len(self.input) * self.weight.numel()
        wanted = min(most, 2e12 / operations) if self.device == "cuda" else 1
        return list(calls) * math.ceil(wanted / len(calls))


def dense_layer(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def _scaled_linear(problem: Problem, fast_accum: bool) -> Contender:
    x, x_scale, weight, weight_scale, _ = problem.quantized
    values, meta = sparse.compress(weight)

    def make_call() -> Apply:
        operands = (x, x_scale, values.clone(), meta.clone(), weight_scale.clone())
        return lambda: sparse.scaled_linear(*operands, None, problem.dtype, fast_accum=fast_accum)

    calls = workloads.rotation(make_call, values.nbytes + meta.nbytes, problem.device)
    return Contender(calls, functools.partial(problem.oracle.check, fast_accum=fast_accum))


def _sparse_layer(problem: Problem) -> Contender:
    layer = sparse.SparseLinear.from_dense(dense_layer(problem.weight), fast_accum=True)
    check = functools.partial(problem.oracle.check, fast_accum=True)
    return Contender(_layer_calls(layer, problem), check)


def _linear(problem: Problem) -> Contender:
    check = problem.check_unscaled(problem.input, problem.weight)
    return Contender(_layer_calls(dense_layer(problem.weight), problem), check)


def _layer_calls(layer: nn.Module, problem: Problem) -> list[Apply]:
    size = sum(tensor.nbytes for tensor in itertools.chain(layer.parameters(), layer.buffers()))
    layers = workloads.rotation(lambda: copy.deepcopy(layer), size, problem.device)
    return [functools.partial(layer, problem.input) for layer in layers]


def _dense_fp8(problem: Problem, fast_accum: bool) -> Contender:
    weight, scale = problem.quantized.weight, problem.quantized.weight_scale

    def make_call() -> Apply:
        operands = problem.quantized._replace(weight=weight.clone(), weight_scale=scale.clone())
        return functools.partial(dense_fp8, operands, problem.dtype, fast_accum)

    calls = workloads.rotation(make_call, weight.nbytes, problem.device)
    check = functools.partial(problem.oracle.check_against_bound, fast_accum=fast_accum)
    return Contender(calls, check)


class _Trial(NamedTuple):
    """cuSPARSELt's variants on one case, entered in a heat that has not been run."""

    variants: dict[str, list[Apply]]
    heat: timing.Heat


_prepared_trials: dict[tuple[Case, Settings], _Trial] = {}


def prepare_cusparselt(problem: Problem) -> None:
    """Keeps the case's trial for the contender, which is made later from an equal problem."""
    _prepared_trials[problem.key] = _cusparselt_trial(problem)


def _cusparselt_trial(problem: Problem) -> _Trial:
    trial = _Trial(dict(_cusparselt_variants(problem)), timing.Heat(problem.device))
    for name, calls in trial.variants.items():
        trial.heat.enter(name, problem.turn(calls, most=8))
    return trial


def _cusparselt(problem: Problem) -> Contender:
    """The fastest of its variants that gives the right output."""
    check = problem.check_unscaled(problem.quantized.input, problem.quantized.weight)
    prepared = _prepared_trials.pop(problem.key, None)
    variants, heat = _cusparselt_trial(problem) if prepared is None else prepared
    times = heat.microseconds(repeats=2)

    def is_right(name: str) -> bool:
        try:
            return check(variants[name][0]()) <= 1
        except Mismatch:
            return False

    ranking = sorted(times, key=times.__getitem__)
    best = next(filter(is_right, ranking), ranking[0])
    return Contender(variants[best], check, f"{best}, of {len(variants)} variants")


def _cusparselt_variants(problem: Problem) -> Iterator[tuple[str, list[Apply]]]:
    """Every algorithm, with the output stored either way round. Raises if none of them runs."""
    x, tokens, dtype = problem.quantized.input, len(problem.input), problem.dtype
    padded = x.new_zeros(tokens + -tokens % CUSPARSELT_TOKENS, x.shape[1])
    padded[:tokens] = x
    packed = torch._cslt_compress(problem.quantized.weight)
    weights = workloads.rotation(packed.clone, packed.nbytes, problem.device)

    def apply(weight: Tensor, algorithm: int, by_token: bool) -> Tensor:
        output = torch._cslt_sparse_mm(
            weight, padded.t(), out_dtype=dtype, transpose_result=by_token, alg_id=algorithm
        )
        return (output if by_token else output.t())[:tokens]

    found = False
    for by_token in True, False:
        refusals: list[RuntimeError] = []
        for algorithm in range(MAX_ALGORITHMS):
            calls: list[Apply] = [functools.partial(apply, w, algorithm, by_token) for w in weights]
            try:
                calls[0]()
            except torch.OutOfMemoryError:
                raise  # It says nothing about the algorithm, which may be the best.
            except RuntimeError as refusal:
                refusals.append(refusal)
                if len(refusals) == MAX_REFUSALS:
                    break
            else:
                found = True
                yield f"algorithm {algorithm}{'' if by_token else ', transposed output'}", calls
    if not found:
        raise refusals[0]


OURS: dict[str, Callable[[Problem], Contender]] = {
    "fast": functools.partial(_scaled_linear, fast_accum=True),
    "accurate": functools.partial(_scaled_linear, fast_accum=False),
    "layer": _sparse_layer,
}
PEERS: dict[str, Callable[[Problem], Contender]] = {
    "fp8_fast": functools.partial(_dense_fp8, fast_accum=True),
    "fp8_accurate": functools.partial(_dense_fp8, fast_accum=False),
    "cusparselt": _cusparselt,
    "linear": _linear,
}

# For each peer, which of ours it is compared with.
RIVALS = {
    "cuda": {
        "fp8_fast": "fast",
        "cusparselt": "fast",
        "fp8_accurate": "accurate",
        "linear": "layer",
    },
    "cpu": {"linear": "layer"},
}
