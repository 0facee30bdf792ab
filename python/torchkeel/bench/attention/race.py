"""Checks our kernel and its peer on one case, then times them in turns."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchkeel.bench import timing
from torchkeel.bench.attention import contenders
from torchkeel.bench.attention.contenders import Attend
from torchkeel.bench.attention.oracle import Inputs, Oracle, Results, check_learned_gradient
from torchkeel.bench.attention.suites import Case, Settings, workload_of
from torchkeel.bench.attention.workloads import Workload
from torchkeel.bench.report import problem_of
from torchkeel.bench.tolerance import Mismatch, require_finite


@dataclass
class Entry:
    """One side's showing. With a problem and times, it ran but its results were wrong."""

    forward_ms: float | None = None
    backward_ms: float | None = None
    share_of_tolerance: float | None = None  # The largest error against float64.
    problem: str | None = None
    refused: str | None = None  # Why torchkeel does not take the case.


def is_refusal(error: Exception) -> bool:
    """Whether one of torchkeel's operators has said that it cannot run a call."""
    return isinstance(error, NotImplementedError | ValueError) and bool(
        re.match(r"(flex_attention|create_block_mask|decode): ", str(error))
    )


def prepare(case: Case, settings: Settings) -> None:
    """Does all the compiling and loading that `race` would. Many processes may do so at once."""
    settings = case.fit(settings)
    _compiled_sides(case, settings)
    small = replace(settings, batch=1, heads=1, length=min(64, settings.length))
    _oracles(workload_of(case, settings), small.random_inputs())
    torch.cuda.empty_cache()


def race(case: Case, settings: Settings) -> dict[str, Entry]:
    """The entries of "ours" and, unless peers are off, of "peer". Needs the device to itself."""
    settings = case.fit(settings)
    sides, entries = _compiled_sides(case, settings)
    if sides:
        entries = entries | _check_and_time(workload_of(case, settings), sides, settings)
    torch.cuda.empty_cache()
    return entries


@functools.cache
def _compiled_sides(case: Case, settings: Settings) -> tuple[dict[str, Attend], dict[str, Entry]]:
    """The sides that have run once, and why any other could not."""
    inputs = settings.random_inputs()
    parameters = workload_of(case, settings).parameters
    try:
        sides = {"ours": contenders.ours(case, settings)}
        _forward_and_backward(sides["ours"], inputs, parameters)
    except Exception as error:
        if not is_refusal(error):
            raise
        return {}, {"ours": Entry(refused=str(error))}
    timing.synchronize(settings.device)  # A fault in our kernel must not be blamed on the peer.
    if settings.peers:
        try:
            attend = contenders.peer(case, settings)
            _forward_and_backward(attend, inputs, parameters)
            sides["peer"] = attend
        except Exception as error:
            return sides, {"peer": Entry(problem=problem_of(error))}
    return sides, {}


def _check_and_time(
    workload: Workload, sides: dict[str, Attend], settings: Settings
) -> dict[str, Entry]:
    inputs = settings.random_inputs()
    oracles = _oracles(workload, inputs)
    entries = {side: _check(attend, workload, inputs, oracles) for side, attend in sides.items()}
    for side, times in time_in_turns(sides, inputs, settings.repeats, workload.parameters).items():
        entries[side].forward_ms, entries[side].backward_ms = times
    return entries


def _forward_and_backward(
    attend: Attend, inputs: Inputs, parameters: tuple[Tensor, ...]
) -> tuple[Results, tuple[Tensor, ...]]:
    """The results, and the gradients of the parameters."""
    output = attend(*inputs[:3])
    gradients = torch.autograd.grad(output, (*inputs[:3], *parameters), inputs.grad_output)
    return Results(output, None, *gradients[:3]), gradients[3:]


def _one_head(tensors: tuple[Tensor | None, ...], batch: int, head: int) -> list[Any]:
    return [x if x is None else x[batch : batch + 1, head : head + 1] for x in tensors]


def _oracles(workload: Workload, inputs: Inputs) -> dict[tuple[int, int], Oracle]:
    """For the first head of the first sequence, and for the last of the last."""
    batch, heads = inputs.query.shape[:2]
    modifications = (workload.score_mod, workload.mask_mod)
    return {
        origin: Oracle(Inputs(*_one_head(inputs, *origin)), *modifications, origin=origin)
        for origin in {(0, 0), (batch - 1, heads - 1)}
    }


def _check(
    attend: Attend, workload: Workload, inputs: Inputs, oracles: dict[tuple[int, int], Oracle]
) -> Entry:
    results, learned = _forward_and_backward(attend, inputs, workload.parameters)
    shares = []
    for (batch, head), oracle in oracles.items():
        try:
            shares.append(oracle.check(Results(*_one_head(results, batch, head))))
            for gradient, parameter in zip(learned, workload.parameters, strict=True):
                assert workload.score_mod is not None
                shares.append(
                    check_learned_gradient(gradient, parameter, inputs, workload.score_mod, head)
                )
        except Mismatch as mismatch:
            return Entry(problem=f"wrong in batch {batch}, head {head}: {mismatch}")
    try:
        for name, result in results._asdict().items():
            if result is not None:
                require_finite(name, result)
    except Mismatch as mismatch:
        return Entry(problem=problem_of(mismatch))
    return Entry(share_of_tolerance=max(shares))


def time_in_turns(
    sides: dict[str, Attend], inputs: Inputs, repeats: int, parameters: tuple[Tensor, ...] = ()
) -> dict[str, list[float]]:
    """Median milliseconds, forward and backward."""

    def turn(attend: Attend, mark: timing.Mark) -> Tensor:
        output = attend(*inputs[:3])
        mark()
        torch.autograd.grad(output, (*inputs[:3], *parameters), inputs.grad_output)
        return output

    turns = {side: functools.partial(turn, attend) for side, attend in sides.items()}
    return timing.take_turns(turns, repeats, inputs.query.device.type)
