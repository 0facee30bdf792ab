"""Advantage estimates as fused scans. C++ checks shapes, dtypes and devices."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import require_tensors
from torchkeel._library import define, needs_dispatch, register_as_constant
from torchkeel._native import call, kernel

from ._flags import as_flags

_Estimates = tuple[Tensor, Tensor]


def gae(
    gamma: float | Tensor,
    lmbda: float | Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> _Estimates:
    """Generalised advantage estimation. Returns `(advantage, value_target)`, which have no grad.

    Args:
        gamma, lmbda: Numbers, or tensors with no dimensions.
        state_value: The values of the states before the steps.
        next_state_value, reward: In the same shape. Sizes of 1 are broadcast, here and below.
        done: Not zero where an episode ended, for any reason. Later steps do not count.
        terminated: Not zero where the next state is worth nothing, which also ends the episode.
            By default, `done`.
        time_dim: The dimension of the steps.
    """
    floats = state_value, next_state_value, reward
    return _GAE(floats, done, terminated, time_dim, (gamma, lmbda))


def vtrace(
    gamma: float | Tensor,
    log_pi: Tensor,
    log_mu: Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rho_thresh: float | Tensor = 1.0,
    c_thresh: float | Tensor = 1.0,
    *,
    time_dim: int = -2,
) -> _Estimates:
    """V-trace. Returns `(advantage, value_target)`, which have no grad.

    Args:
        log_pi, log_mu: The actions' log-probabilities under the learner's policy and under the one
            that acted.
        rho_thresh, c_thresh: The limits of the policies' ratio, in a step's own error and in what
            it takes from later steps.

    The other arguments are those of `gae`.
    """
    floats = state_value, next_state_value, reward, log_pi, log_mu
    return _VTRACE(floats, done, terminated, time_dim, (gamma, rho_thresh, c_thresh))


def _allocate(state_value: Tensor, *_: object) -> _Estimates:
    layout = torch.contiguous_format
    return (
        torch.empty_like(state_value, memory_format=layout),
        torch.empty_like(state_value, memory_format=layout),
    )


class _Estimator:
    """An operator that takes float tensors, the two flags, the time dimension and some factors."""

    def __init__(self, name: str, floats: tuple[str, ...], factors: tuple[str, ...]) -> None:
        self._name = name
        self._tensor_names = (*floats, "done", "terminated")
        self._factor_names = factors
        self._fill = kernel(f"_{name}_into")
        parameters = [
            *(f"Tensor {tensor}" for tensor in self._tensor_names),
            "int time_dim",
            *(f"float {factor}, Tensor? {factor}_tensor" for factor in factors),
        ]
        schema = f"({', '.join(parameters)}) -> (Tensor advantage, Tensor value_target)"
        self._operator: Callable[..., _Estimates] = define(
            name, schema, _allocate, self._run, torch.Tag.flexible_layout
        )
        register_as_constant(self._operator)

    def __call__(
        self,
        floats: tuple[Tensor, ...],
        done: Tensor,
        terminated: Tensor | None,
        time_dim: int,
        factors: tuple[float | Tensor, ...],
    ) -> _Estimates:
        done = as_flags(done)
        flags = done, done if terminated is None else as_flags(terminated)
        tensors = floats + flags
        require_tensors(self._name, self._tensor_names, *tensors)
        arguments: list[Any] = [*_promoted(floats), *flags, self._wrapped(time_dim, floats[0])]
        for name, factor in zip(self._factor_names, factors, strict=True):
            if isinstance(factor, float):
                arguments += factor, None
            elif isinstance(factor, Tensor):
                arguments += 0.0, self._checked(name, factor)
                tensors += (factor,)
            elif isinstance(factor, Real):
                arguments += float(factor), None
            else:
                raise TypeError(
                    f"{self._name}: {name} must be a number or a tensor, "
                    f"got {type(factor).__name__}"
                )
        return (self._operator if needs_dispatch(self._name, *tensors) else self._run)(*arguments)

    def _run(self, *arguments: Any) -> _Estimates:
        estimates = _allocate(arguments[0])
        call(self._fill, *arguments, *estimates)
        return estimates

    def _wrapped(self, time_dim: int, state_value: Tensor) -> int:
        if not isinstance(time_dim, int):
            raise TypeError(f"{self._name}: time_dim must be an int, got {type(time_dim).__name__}")
        rank = state_value.dim()
        if not -rank <= time_dim < rank:
            raise IndexError(
                f"{self._name}: time_dim must be a dimension of state_value, which has shape "
                f"{list(state_value.shape)}, got {time_dim}"
            )
        return time_dim % rank

    def _checked(self, name: str, factor: Tensor) -> Tensor:
        # Values often require grad by the way. A factor does only if someone means to learn it.
        if factor.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{self._name}: {name} must not require grad, since the results have no gradient"
            )
        return factor if factor.dtype == torch.float64 or factor.is_complex() else factor.float()


def _promoted(floats: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Under autocast, for one, the values are narrower than the rewards."""
    dtypes = [tensor.dtype for tensor in floats]
    if dtypes.count(dtypes[0]) == len(dtypes):
        return floats
    dtype = functools.reduce(torch.promote_types, dtypes)
    return tuple(tensor.detach().to(dtype) for tensor in floats)


_ROLLOUT = "state_value", "next_state_value", "reward"
_GAE = _Estimator("gae", _ROLLOUT, ("gamma", "lmbda"))
_VTRACE = _Estimator("vtrace", (*_ROLLOUT, "log_pi", "log_mu"), ("gamma", "rho_thresh", "c_thresh"))
