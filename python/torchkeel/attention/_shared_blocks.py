"""Blocks that were found for the first sequence or head, when a call has others too.

`create_block_mask` makes such blocks for `B=None` or `H=None`. They hold for the others only if the
mask does not read `b` or `h`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._block_lists import PARTIAL
from ._dispatch import call_traced
from ._eager import OPERATORS
from ._tracer import MaskMod, Mods, trace
from ._tracer.nodes import reads_leaf

Leaves = tuple[bool, bool]  # One for `b` and one for `h`.


class Origin(NamedTuple):
    """What `create_block_mask` made a mask's blocks from."""

    mask_mod: MaskMod
    device: torch.device
    # Which it reads of those that it was given one of. Under torch.compile that is known too late.
    leaves: Leaves
    is_traced: bool
    # The function that says the same as the blocks. None once they may have been written to.
    formula: MaskMod | None

    def traced(self, program: str | None = None) -> "Origin | None":
        """With the leaves that the mask does read, or None if its blocks serve every call."""
        if program is None:
            program = trace(Mods(mask=self.mask_mod), self.device)[0]
        leaves = _read_by(program, self.leaves)
        return self._replace(leaves=leaves, is_traced=True) if any(leaves) else None


def states_for(origin: Origin, states: Tensor, query: Tensor, is_as_made: bool) -> Tensor | None:
    """`states` if they hold for all of `query`. Otherwise the mask has to decide in every block."""
    leaves = (
        origin.leaves[0] and states.size(0) == 1 and query.size(0) > 1,
        origin.leaves[1] and states.size(1) == 1 and query.size(1) > 1,
    )
    if not leaves[0] and not leaves[1]:
        return states
    if origin.is_traced:
        _require_as_made(leaves, is_as_made)
        return None
    arguments = states, bool(leaves[0]), bool(leaves[1]), is_as_made
    checked: Tensor = call_traced(
        "check_shared_blocks", Mods(mask=origin.mask_mod), origin.device, arguments
    )
    return checked


def _check(program: str, captures: Any, states: Tensor, *flags: bool) -> Tensor:
    """`states_for` in a compiled graph, where the result has to be a tensor."""
    leaves = _read_by(program, (flags[0], flags[1]))
    if not any(leaves):
        return states.view_as(states)
    _require_as_made(leaves, flags[2])
    return torch.full_like(states, PARTIAL)


def _read_by(program: str, among: Leaves) -> Leaves:
    return among[0] and reads_leaf(program, "batch"), among[1] and reads_leaf(program, "head")


def _require_as_made(leaves: Leaves, is_as_made: bool) -> None:
    if not is_as_made:
        one, index, size = ("sequence", "b", "B") if leaves[0] else ("head", "h", "H")
        raise ValueError(
            f"flex_attention: block_mask was made for one {one} from a mask_mod that reads "
            f"{index}, and the call has several. Its mask_mod was replaced or its blocks may have "
            f"been written to, so the others' are unknown. Give create_block_mask the real {size}"
        )


OPERATORS["check_shared_blocks"] = _check
