"""Each library's way to apply a weight. Quantising and packing happen here, outside the timing."""

import contextlib
import copy
import importlib
import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchkeel import sparse
from torchkeel.bench import timing
from torchkeel.bench.bandwidth import moving, rotation
from torchkeel.bench.case import Call, Clock, Contender, Json, Run
from torchkeel.bench.checks import kept_bytes, require_finite
from torchkeel.testing.sparse import Operands, Oracle, dense_fp8, dense_layer
from torchkeel.testing.tolerance import Mismatch, share_of_tolerance

CHECKED_TOKENS = 256  # About this many rows of a larger output are compared with float64.
CUSPARSELT_TOKENS = 16  # It takes only multiples of this.
MAX_ALGORITHMS = 64
MAX_REFUSALS = 3  # cuSPARSELt does not say how many algorithms it has, but refuses further ids.

Apply = Callable[..., Tensor]
Check = Callable[[Tensor], float]  # As Oracle.check.


def random_weight(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Tensor:
    """Normal values at two random places of each four."""
    torch.manual_seed(0)
    patterns = torch.tensor([[x >> i & 1 for i in range(4)] for x in (3, 5, 6, 9, 10, 12)]).bool()
    choices = torch.randint(6, (*shape[:-1], math.ceil(shape[-1] / 4)), device=device)
    kept = patterns.to(device)[choices].flatten(-2)[..., : shape[-1]]
    return torch.randn(shape, dtype=dtype, device=device).mul_(shape[-1] ** -0.5).where(kept, 0)


class Product:
    """One case's tensors, which all the contenders share."""

    def __init__(self, shape: tuple[int, int], tokens: int, dtype: torch.dtype, device: str):
        self.key, self.device, self.dtype = (shape, tokens), device, dtype
        self.weight = random_weight(shape, dtype, device)
        self.input = torch.randn(tokens, shape[1], dtype=dtype, device=device)
        self.fp8 = Operands(*sparse.quantize_rows(self.input), *sparse.quantize_rows(self.weight))
        # An odd step meets every position within a tile. The last token is always among them.
        step = (tokens // CHECKED_TOKENS) | 1
        self._checked = slice((tokens - 1) % step, None, step)
        self.oracle = Oracle(self.fp8, self._checked)

    def check_unscaled(self, input: Tensor, weight: Tensor) -> Check:
        """For a peer that applies no scales, and that may accumulate as it likes."""
        ones = partial(torch.ones, device=self.device)
        oracle = Oracle(Operands(input, ones(len(input)), weight, ones(len(weight))), self._checked)
        return partial(oracle.check_against_bound, fast_accum=True)

    def copies(self, *weights: Any) -> list[tuple[Any, ...]]:
        """Of tensors, or of a layer."""
        tensors = weights[0].state_dict().values() if isinstance(weights[0], nn.Module) else weights
        size = sum(tensor.nbytes for tensor in tensors)
        return rotation(partial(copy.deepcopy, weights), size, self.device)

    def run(self, apply: Apply, copies: list[Any], check: Check, most: int = 32) -> Run:
        """A turn has whole laps of the copies: `most` calls to hide its launch, or a few long."""

        def figures(output: Tensor) -> Json:
            return {"share_of_tolerance": check(output), **require_finite("the output", output)}

        operations = 2 * len(self.input) * self.weight.numel()
        wanted = min(most, 2e12 / operations) if self.device == "cuda" else 1
        calls: list[Call] = [partial(apply, *weights) for weights in copies]
        return Run(calls * math.ceil(wanted / len(calls)), figures, context=torch.no_grad)

    def run_packed(self, multiply: Apply, check: Check) -> Run:
        """torchao's function has the arguments of ours, and reads the same packed weights."""
        copies = self.copies(*sparse.compress(self.fp8.weight), self.fp8.weight_scale)
        return self.run(lambda *x: multiply(*self.fp8[:2], *x, None, self.dtype), copies, check)

    def run_layer(self, layer: nn.Module, check: Check) -> Run:
        return self.run(lambda each: each(self.input), self.copies(layer), check)


def _scaled_linear(fast_accum: bool, product: Product) -> Run:
    multiply = partial(sparse.scaled_linear, fast_accum=fast_accum)
    return product.run_packed(multiply, partial(product.oracle.check, fast_accum=fast_accum))


def _torchao(product: Product) -> Run:
    ops = importlib.import_module("torchao.ops")
    # torchao loads its binary only on the release of torch that built it, but later ones run it.
    for binary in Path(str(ops.__file__)).parent.glob("_C_cutlass_90a*.so"):
        torch.ops.load_library(binary)  # type: ignore[no-untyped-call]
    check = partial(product.oracle.check_against_bound, fast_accum=True)
    return product.run_packed(ops.rowwise_scaled_linear_sparse_cutlass_f8f8, check)


def _sparse_layer(fast_accum: bool, product: Product) -> Run:
    layer = sparse.SparseLinear.from_dense(dense_layer(product.weight), fast_accum=fast_accum)
    return product.run_layer(layer, partial(product.oracle.check, fast_accum=fast_accum))


def _linear(product: Product) -> Run:
    check = product.check_unscaled(product.input, product.weight)
    return product.run_layer(dense_layer(product.weight), check)


def _dense_fp8(fast_accum: bool, product: Product) -> Run:
    def apply(weight: Tensor, scale: Tensor) -> Tensor:
        return dense_fp8(Operands(*product.fp8[:2], weight, scale), product.dtype, fast_accum)

    check = partial(product.oracle.check_against_bound, fast_accum=fast_accum)
    return product.run(apply, product.copies(*product.fp8[2:4]), check)


# By a product's key: cuSPARSELt's variants, entered in a heat that has not been run.
_trials: dict[object, tuple[Mapping[str, Callable[..., Run]], timing.Heat]] = {}


def _enter_cusparselt(product: Product) -> None:
    """Capturing them all is slow, so it is done while other cases compile."""
    variants, heat = _cusparselt_variants(product), timing.Heat(product.device, Clock.GRAPH)
    for name, variant in variants.items():
        heat.enter(name, variant(most=8))
    _trials[product.key] = variants, heat


def _cusparselt(product: Product) -> Run:
    """The fastest of its variants that gives the right output."""
    if product.key not in _trials:
        _enter_cusparselt(product)
    variants, heat = _trials.pop(product.key)
    times = heat.times(repeats=2)
    for name in sorted(times, key=lambda name: times[name]["milliseconds"]):
        run, note = variants[name](), f"{name}, of {len(variants)} variants"
        with contextlib.suppress(Mismatch):
            run.check(run.once())
            break
    return run.adding(lambda _: {"note": note})


def _cusparselt_variants(product: Product) -> Mapping[str, Callable[..., Run]]:
    """Every algorithm, with the output stored either way round. Raises if none of them runs."""
    x, _, weight, *_ = product.fp8
    padded = x.new_zeros(len(x) + -len(x) % CUSPARSELT_TOKENS, x.shape[1])
    padded[: len(x)] = x
    copies, check = product.copies(torch._cslt_compress(weight)), product.check_unscaled(x, weight)

    def apply(algorithm: int, by_token: bool, packed: Tensor) -> Tensor:
        options: Json = {"out_dtype": product.dtype, "transpose_result": by_token}
        output = torch._cslt_sparse_mm(packed, padded.t(), alg_id=algorithm, **options)
        return (output if by_token else output.t())[: len(x)]

    variants, refusals = {}, {True: list[RuntimeError](), False: []}
    for by_token, algorithm in itertools.product(refusals, range(MAX_ALGORITHMS)):
        try:
            if len(refusals[by_token]) < MAX_REFUSALS:
                (variant := partial(apply, algorithm, by_token))(*copies[0])
                name = f"algorithm {algorithm}{'' if by_token else ', transposed output'}"
                variants[name] = partial(product.run, variant, copies, check)
        except torch.OutOfMemoryError:
            raise  # It says nothing about the algorithm, which may be the best.
        except RuntimeError as refusal:
            refusals[by_token].append(refusal)
    if not variants:
        raise refusals[True][0]
    return variants


class Matrix:
    """What the operations of the bandwidth suite read."""

    def __init__(self, side: int, dtype: torch.dtype, device: str) -> None:
        self.dense, self._device = random_weight((side, side), dtype, device), device
        self.sources = rotation(self.dense.clone, self.dense.nbytes, device)

    def quantize_rows(self) -> Run:
        def check(values: Tensor, scale: Tensor) -> None:
            exact, format_ = self.dense.double() / scale[:, None], torch.finfo(values.dtype)
            half_ulp = 0.501 * format_.eps * exact.abs().clamp(min=format_.tiny)
            share_of_tolerance("quantize_rows", values.float(), exact, half_ulp)

        return self._rotated(sparse.quantize_rows, self.dense, check)

    def compress(self) -> Run:
        def check(values: Tensor, meta: Tensor) -> None:
            if not sparse.decompress(values, meta, len(weight)).float().equal(weight.float()):
                raise Mismatch("compress and decompress changed the weight")

        weight = sparse.quantize_rows(self.dense)[0]
        return self._rotated(partial(sparse.compress, check=False), weight, check)

    def _rotated(self, job: Callable[..., Any], source: Tensor, check: Callable[..., Any]) -> Run:
        """Each call keeps its latest output, since writes to one buffer might stay in the cache."""

        def call(index: int) -> object:
            outputs[index] = job(sources[index])
            return outputs[index]

        sources, outputs = rotation(source.clone, source.nbytes, self._device), dict[int, object]()
        calls = [partial(call, index) for index in range(len(sources))]
        return moving([source, *job(source)], calls, lambda results: check(*results) or {})


def memory(shape: tuple[int, int], dtype: torch.dtype, device: str) -> Json:
    """What a layer holds once it has run and the dense one is gone."""

    def used_layer() -> nn.Module:
        layer = sparse.SparseLinear.from_dense(dense_layer(random_weight(shape, dtype, device)))
        layer(torch.ones(1, shape[1], dtype=dtype, device=device))
        return layer

    layer, (rows, columns) = used_layer(), shape
    members = [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
    held = sum(x.untyped_storage().nbytes() for x in members if isinstance(x, Tensor))
    if device == "cuda":
        held = kept_bytes(used_layer)  # Of a second layer: what is loaded once is not a layer's.
    each = (held - rows * torch.float32.itemsize) / (rows * columns)  # Beside the scales.
    return {"out_features": rows, "in_features": columns, "bytes": held, "bytes_per_element": each}


FAST = Contender("fast", partial(_scaled_linear, True))
ACCURATE = Contender("accurate", partial(_scaled_linear, False))
LAYER = Contender("layer", partial(_sparse_layer, True))
DEFAULT_LAYER = Contender("default layer", partial(_sparse_layer, False))
LINEAR = Contender("linear", _linear)
TORCHAO = Contender("torchao", _torchao, "^NotImplementedError", needs="torchao")
# Each ratio's name, our contender and the peer. Only the last runs on the CPU.
RIVALS = (
    ("fp8_fast", FAST, Contender("fp8_fast", partial(_dense_fp8, True))),
    ("cusparselt", FAST, Contender("cusparselt", _cusparselt, prepare=_enter_cusparselt)),
    ("torchao", FAST, TORCHAO),
    ("fp8_accurate", ACCURATE, Contender("fp8_accurate", partial(_dense_fp8, False))),
    ("torchao_accurate", ACCURATE, TORCHAO),
    ("linear", LAYER, LINEAR),
)
