"""flash-attn's options as a score modification and a mask.

The options align the last query with the last key. So they see a query at `q + shift`, where the
shift is the number of keys less the number of queries. It comes as a tensor, so that one kernel
serves every length.
"""

from functools import partial

from torch import Tensor

from torchkeel.attention import _formulas
from torchkeel.attention._tracer import MaskMod, Mods, ScoreMod, register_constant_module

from ._options import NO_WINDOW, Options

PLAIN, CAUSAL = Mods(), Mods(mask=_formulas.causal)

register_constant_module(__name__)


def needs_shift(options: Options, window: tuple[int, int]) -> bool:
    return window != NO_WINDOW or options.slopes is not None or options.chunk != 0


def modifications(options: Options, window: tuple[int, int], shift: Tensor | None) -> Mods:
    """`window` is the part of the options' window that the kernel does not apply by itself."""
    return Mods(_score_mod(options, shift), _mask_mod(options, window, shift))


def _score_mod(options: Options, shift: Tensor | None) -> ScoreMod | None:
    steps: list[ScoreMod] = []
    if options.softcap is not None:
        steps.append(partial(_formulas.soft_cap, options.softcap))
    if options.slopes is not None:
        bias: ScoreMod = partial(_alibi, options.slopes)
        steps.append(bias if shift is None else partial(_formulas.shifted_score, bias, shift))
    if options.score_mod is not None:
        steps.append(options.score_mod)
    if len(steps) > 1:
        return partial(_formulas.chain, tuple(steps))
    return steps[0] if steps else None


def _mask_mod(options: Options, window: tuple[int, int], shift: Tensor | None) -> MaskMod | None:
    mask = _formulas.window_mask(*window)
    if options.chunk != 0:
        mask = _both(mask, partial(_same_chunk, options.chunk))
    if mask is not None and shift is not None:
        mask = partial(_formulas.shifted_mask, mask, shift)
    return mask if options.mask_mod is None else _both(mask, options.mask_mod)


def _both(first: MaskMod | None, second: MaskMod) -> MaskMod:
    return second if first is None else partial(_formulas.both, first, second)


def _same_chunk(chunk: int, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return q // chunk == k // chunk


def _alibi(slopes: Tensor, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    slope = slopes[h] if slopes.dim() == 1 else slopes[b, h]
    return score - slope.float() * (q - k).abs()
