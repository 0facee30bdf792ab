"""Making and combining masks."""

import inspect
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import checked_size

from ._block_lists import FULL, PARTIAL
from ._block_mask import DEFAULT_BLOCK_SIZE, BlockMask
from ._checks import block_size_pair, require_callable
from ._dispatch import call_traced
from ._eager import OPERATORS, call_eagerly
from ._operators import classify
from ._shared_blocks import Origin
from ._tracer import MaskMod, Mods, ScoreMod

DeviceLike = torch.device | str | int | None


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: DeviceLike = None,
    BLOCK_SIZE: int | tuple[int, int] = DEFAULT_BLOCK_SIZE,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Finds the empty, partial and full blocks of `mask_mod`, without building the dense mask.

    Pass None for `B` or `H` if the mask is the same for every batch or head. `device` defaults to
    the current GPU if there is one. Without `separate_full_blocks`, full blocks count as partial.
    The other options have no effect.
    """
    operator = "create_block_mask"
    block_size = block_size_pair(operator, BLOCK_SIZE)
    shape = _shape(operator, B, H, Q_LEN, KV_LEN)
    states, program = _classify(operator, mask_mod, shape, block_size, device)
    if not separate_full_blocks:
        states = states.clamp(max=PARTIAL)
    lengths = shape[2], shape[3]
    mask = BlockMask._from_states(states, lengths, block_size, mask_mod, separate_full_blocks)
    if shape[0] == 1 or shape[1] == 1:
        origin = Origin(mask_mod, states.device, (shape[0] == 1, shape[1] == 1), False, mask_mod)
        mask._origin = origin if program is None else origin.traced(program)
    return mask


def create_mask(
    mod_fn: ScoreMod | MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: DeviceLike = None,
) -> Tensor:
    """The dense bool mask of a `mask_mod`, or where a `score_mod` does not take 0 to -inf."""
    function: Any = mod_fn

    def is_finite(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        score = b.new_zeros((), dtype=torch.float32)
        kept: Tensor = function(score, b, h, q, k) != -torch.inf
        return kept

    mask_mod = is_finite if callable(mod_fn) and _takes_a_score(mod_fn) else function
    shape = _shape("create_mask", B, H, Q_LEN, KV_LEN)
    return _classify("create_mask", mask_mod, shape, (1, 1), device)[0] == FULL


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    """Keeps the pairs that all of `mask_mods` keep."""
    require_callable("and_masks", *mask_mods)

    def and_mask(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        kept = b.new_ones((), dtype=torch.bool)
        for mask_mod in mask_mods:
            kept = kept & mask_mod(b, h, q_idx, kv_idx)
        return kept

    return and_mask


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    """Keeps the pairs that any of `mask_mods` keeps."""
    require_callable("or_masks", *mask_mods)

    def or_mask(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        kept = b.new_zeros((), dtype=torch.bool)
        for mask_mod in mask_mods:
            kept = kept | mask_mod(b, h, q_idx, kv_idx)
        return kept

    return or_mask


def _takes_a_score(function: Any) -> bool:
    if isinstance(function, torch.nn.Module):
        function = function.forward
    if hasattr(function, "__code__") and function.__code__.co_argcount == 4:
        return False  # Older versions of Dynamo cannot inspect a local function.
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(parameter.default is parameter.empty for parameter in positional) == 5


def _shape(operator: str, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int) -> list[int]:
    return [
        1 if B is None else checked_size(operator, "B", B),
        1 if H is None else checked_size(operator, "H", H),
        checked_size(operator, "Q_LEN", Q_LEN),
        checked_size(operator, "KV_LEN", KV_LEN),
    ]


def _classify(
    operator: str,
    mask_mod: MaskMod,
    shape: list[int],
    block_size: tuple[int, int],
    device: DeviceLike,
) -> tuple[Tensor, str | None]:
    """The states and the mask's program, which is not yet known under torch.compile."""
    require_callable(operator, mask_mod)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.empty(0, device=device).device  # "cuda" gets its index.
    mods, arguments = Mods(mask=mask_mod), (shape, *block_size, device)
    if torch.compiler.is_dynamo_compiling():
        return call_traced("classify_blocks", mods, device, arguments, operator), None
    results: tuple[Tensor, str] = call_eagerly(
        "classify_and_tell", mods, device, arguments, operator
    )
    return results


OPERATORS["classify_and_tell"] = lambda program, *rest: (classify(program, *rest), program)
