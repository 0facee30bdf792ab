"""Refuses what a modification does with real tensors, if a kernel could not do it for each pair.

The trace runs once, and the kernel reads the captures afterwards. So a random draw would be the
same for all pairs, and a tensor that changes in place would show only its last value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel._internals import LightDispatchMode, share_memory, version_of, written_by

from .errors import TraceError, located, unsupported
from .nodes import Number

RANDOM_NUMBERS = (
    "one trace serves every position, so all would share one random number. Draw a tensor before "
    "the call and index it, or pass dropout_p"
)


def is_idle_dropout(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Dropout draws nothing in evaluation, or with a probability of zero."""
    if "dropout" not in name:
        return False
    probability = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
    training = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
    return not training or probability == 0


class Effects(LightDispatchMode):  # type: ignore[no-untyped-call]
    """The real tensors that one trace has read. Inside `with`, it sees each operator on them."""

    def __init__(self) -> None:
        self._read: list[tuple[Tensor, int]] = []  # With the version that each had then.
        self._superseded: list[Tensor] = []
        self._complaint = ""
        self.assignee: Tensor | None = None  # The left side of a `+=` that is under way.
        self.has_computed = False  # Whether the trace depends on what a real tensor holds.

    def read(self, tensor: Tensor) -> None:
        for superseded in self._superseded:
            if share_memory(tensor, superseded):
                raise unsupported(
                    "a read of a tensor that `+=` or the like has changed under another name",
                    "a real tensor cannot hold a traced value. Write `x = x + y`",
                )
        self._read.append((tensor, version_of(tensor)))

    def value_on_host(self, scalar: Tensor) -> Number | None:
        if type(scalar) is not Tensor or not scalar.is_cpu or scalar.requires_grad:
            return None
        self.has_computed = True
        return scalar.item()

    def supersede(self, tensor: Tensor) -> None:
        """A traced value has taken the place of `tensor`, whose own value is out of date."""
        self._superseded.append(tensor)
        self.assignee = None
        self.has_computed = True  # Which other tensors share its memory now matters.

    def require_unchanged(self) -> None:
        if self._complaint:
            raise TraceError(self._complaint)
        # A graph of torch.compile runs the modification's operators outside `with`.
        for tensor, version in self._read:
            if version_of(tensor) != version:
                raise TraceError(_changed(tensor))

    def _dispatch(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.has_computed = True
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if is_random and not is_idle_dropout(name, args, kwargs):
            raise unsupported(name, RANDOM_NUMBERS)
        # Versions miss a change through `.data`, and any change in inference mode.
        for written in written_by(operator, args, kwargs):
            for tensor, _ in self._read:
                if share_memory(written, tensor):
                    # Raised here, it would only make Python turn `x *= 2` into `x = x * 2`.
                    self._complaint = located(_changed(tensor))
        return operator(*args, **kwargs)


# Defined in the class, it would get a wrapper that imports Dynamo, which takes seconds.
Effects.__torch_dispatch__ = Effects._dispatch  # type: ignore[method-assign, assignment]


def _changed(tensor: Tensor) -> str:
    return (
        f"flex_attention: a modification changed a tensor of shape {tuple(tensor.shape)} in "
        "place after reading it, and the kernel would see only its last value. Use the "
        "out-of-place form"
    )
