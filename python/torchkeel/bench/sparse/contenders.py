"""Each library's way to apply a weight. Quantising and packing happen here, outside the timing."""

import copy
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from torchkeel import sparse
from torchkeel.bench import timing
from torchkeel.bench.bandwidth import rotation
from torchkeel.bench.case import Call, Clock, Contender, Json, Run
from torchkeel.testing.sparse import (
    Operands,
    Oracle,
    dense_fp8,
    dense_layer,
    random_input,
    random_weight,
)
from torchkeel.testing.tolerance import Mismatch, require_finite

CALLS_PER_TURN = 32
CHECKED_TOKENS = 256  # About this many rows of a larger output are compared with float64.
CUSPARSELT_TOKENS = 16  # It takes only multiples of this.
MAX_ALGORITHMS = 64
MAX_REFUSALS = 3  # cuSPARSELt does not say how many algorithms it has, but refuses further ids.

Check = Callable[[Tensor], float]  # As Oracle.check.


class Problem:
    """One case's tensors, which all the contenders share."""

    def __init__(
        self, shape: tuple[int, int], tokens: int, dtype: torch.dtype, device: str
    ) -> None:
        self.key, self.device, self.dtype = (shape, tokens), device, dtype
        self.input = random_input((tokens, shape[1]), dtype, device)
        self.weight = random_weight(shape, dtype, device)
        self.quantized = Operands(
            *sparse.quantize_rows(self.input), *sparse.quantize_rows(self.weight)
        )
        # An odd step meets every position within a tile. The last token is always among them.
        step = (tokens // CHECKED_TOKENS) | 1
        self._checked = slice((tokens - 1) % step, None, step)
        self.oracle = Oracle(self.quantized, self._checked)

    def check_unscaled(self, input: Tensor, weight: Tensor) -> Check:
        """For a peer that applies no scales, and that may accumulate as it likes."""
        ones = functools.partial(torch.ones, device=self.device)
        oracle = Oracle(Operands(input, ones(len(input)), weight, ones(len(weight))), self._checked)
        return functools.partial(oracle.check_against_bound, fast_accum=True)

    def run(self, calls: Sequence[Call], check: Check) -> Run:
        """`calls` has one for each copy of the weight."""

        def figures(output: Tensor) -> Json:
            share = check(output)
            require_finite("the output", output)
            return {"share_of_tolerance": share}

        return Run(self.turn(calls, CALLS_PER_TURN), figures, context=torch.no_grad)

    def turn(self, calls: Sequence[Call], most: int) -> list[Call]:
        """Whole laps of `calls`: `most` calls to hide a graph's launch, fewer if each is long."""
        operations = 2 * len(self.input) * self.weight.numel()
        wanted = min(most, 2e12 / operations) if self.device == "cuda" else 1
        return list(calls) * math.ceil(wanted / len(calls))


def _packed_product(multiply: Callable[..., Tensor], problem: Problem) -> list[Call]:
    """torchao's function has the arguments of ours, and reads the same packed weights."""
    x, x_scale, weight, weight_scale, _ = problem.quantized
    values, meta = sparse.compress(weight)

    def make_call() -> Call:
        operands = (x, x_scale, values.clone(), meta.clone(), weight_scale.clone())
        return functools.partial(multiply, *operands, None, problem.dtype)

    return rotation(make_call, values.nbytes + meta.nbytes, problem.device)


def _scaled_linear(fast_accum: bool, problem: Problem) -> Run:
    calls = _packed_product(functools.partial(sparse.scaled_linear, fast_accum=fast_accum), problem)
    return problem.run(calls, lambda output: problem.oracle.check(output, fast_accum))


def _torchao(problem: Problem) -> Run:
    ops = importlib.import_module("torchao.ops")
    # torchao loads its binary only on the release of torch that built it, but later ones run it.
    for binary in Path(str(ops.__file__)).parent.glob("_C_cutlass_90a*.so"):
        torch.ops.load_library(binary)  # type: ignore[no-untyped-call]
    calls = _packed_product(ops.rowwise_scaled_linear_sparse_cutlass_f8f8, problem)
    return problem.run(calls, lambda output: problem.oracle.check_against_bound(output, True))


def _sparse_layer(problem: Problem) -> Run:
    layer = sparse.SparseLinear.from_dense(dense_layer(problem.weight), fast_accum=True)
    return _layer_run(layer, lambda output: problem.oracle.check(output, fast_accum=True), problem)


def _linear(problem: Problem) -> Run:
    check = problem.check_unscaled(problem.input, problem.weight)
    return _layer_run(dense_layer(problem.weight), check, problem)


def _layer_run(layer: nn.Module, check: Check, problem: Problem) -> Run:
    size = sum(tensor.nbytes for tensor in itertools.chain(layer.parameters(), layer.buffers()))
    layers = rotation(lambda: copy.deepcopy(layer), size, problem.device)
    return problem.run([functools.partial(layer, problem.input) for layer in layers], check)


def _dense_fp8(fast_accum: bool, problem: Problem) -> Run:
    weight, scale = problem.quantized.weight, problem.quantized.weight_scale

    def make_call() -> Call:
        operands = problem.quantized._replace(weight=weight.clone(), weight_scale=scale.clone())
        return functools.partial(dense_fp8, operands, problem.dtype, fast_accum)

    calls = rotation(make_call, weight.nbytes, problem.device)
    return problem.run(calls, lambda output: problem.oracle.check_against_bound(output, fast_accum))


# By a problem's key: cuSPARSELt's variants, entered in a heat that has not been run.
_trials: dict[object, tuple[dict[str, list[Call]], timing.Heat]] = {}


def _enter_cusparselt(problem: Problem) -> None:
    """Capturing them all is slow, so it is done while other cases compile."""
    variants, heat = dict(_cusparselt_variants(problem)), timing.Heat(problem.device, Clock.GRAPH)
    for name, calls in variants.items():
        heat.enter(name, Run(problem.turn(calls, most=8), dict))
    _trials[problem.key] = variants, heat


def _cusparselt(problem: Problem) -> Run:
    """The fastest of its variants that gives the right output."""
    check = problem.check_unscaled(problem.quantized.input, problem.quantized.weight)
    if problem.key not in _trials:
        _enter_cusparselt(problem)
    variants, heat = _trials.pop(problem.key)
    times = heat.times(repeats=2)

    def is_right(name: str) -> bool:
        try:
            return check(variants[name][0]()) <= 1
        except Mismatch:
            return False

    ranking = sorted(times, key=lambda name: times[name]["milliseconds"])
    best = next(filter(is_right, ranking), ranking[0])
    note = {"note": f"{best}, of {len(variants)} variants"}
    return problem.run(variants[best], check)._replace(figures=lambda _: note)


def _cusparselt_variants(problem: Problem) -> Iterator[tuple[str, list[Call]]]:
    """Every algorithm, with the output stored either way round. Raises if none of them runs."""
    x, tokens, dtype = problem.quantized.input, len(problem.input), problem.dtype
    padded = x.new_zeros(tokens + -tokens % CUSPARSELT_TOKENS, x.shape[1])
    padded[:tokens] = x
    packed = torch._cslt_compress(problem.quantized.weight)
    weights = rotation(packed.clone, packed.nbytes, problem.device)

    def apply(weight: Tensor, algorithm: int, by_token: bool) -> Tensor:
        output = torch._cslt_sparse_mm(
            weight, padded.t(), out_dtype=dtype, transpose_result=by_token, alg_id=algorithm
        )
        return (output if by_token else output.t())[:tokens]

    found = False
    for by_token in True, False:
        refusals: list[RuntimeError] = []
        for algorithm in range(MAX_ALGORITHMS):
            calls: list[Call] = [functools.partial(apply, w, algorithm, by_token) for w in weights]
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


OURS = {
    "fast": Contender("fast", functools.partial(_scaled_linear, True)),
    "accurate": Contender("accurate", functools.partial(_scaled_linear, False)),
    "layer": Contender("layer", _sparse_layer),
}
# Each peer, and which of ours it is compared with. Only the last runs on the CPU.
RIVALS = (
    (Contender("fp8_fast", functools.partial(_dense_fp8, True)), "fast"),
    (Contender("cusparselt", _cusparselt, prepare=_enter_cusparselt), "fast"),
    (Contender("torchao", _torchao, "^NotImplementedError", needs="torchao"), "fast"),
    (Contender("fp8_accurate", functools.partial(_dense_fp8, False)), "accurate"),
    (Contender("linear", _linear), "layer"),
)
