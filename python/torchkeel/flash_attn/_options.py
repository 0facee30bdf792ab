"""The arguments that flash-attn's functions share, checked, and the results that they ask for."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel._arguments import checked_size, require_tensor
from torchkeel.attention._checks import on_another_device, require_mods, require_probability
from torchkeel.attention._scales import FLOAT8
from torchkeel.attention._sinks import with_sinks
from torchkeel.attention._tracer import MaskMod, ScoreMod

from ._checks import wrong_layout

UNBOUNDED = -1
NO_WINDOW = UNBOUNDED, UNBOUNDED
_WIDEST_WINDOW = 2**31 - 1  # No sequence is longer.

_SINK_NAMES = ("sinks", "s_aux", "learnable_sink")
_DESCALES = ("q_descale", "k_descale", "v_descale")
# These choose among the kernels of FlashAttention-3 and its forks, and change no result.
_TUNING = ("fa_version", "num_splits", "pack_gqa", "scheduler_metadata", "sm_margin")


class Options:
    """What a call asks for besides its operands. `op` is the function that the user called."""

    # Most calls leave most of these as they are, and so take no time to set them.
    is_plain = True  # Whether the window is the only option that changes a result.
    window = NO_WINDOW
    dropout_p = 0.0
    softcap: float | None = None
    slopes: Tensor | None = None
    chunk = 0
    sinks: Tensor | None = None
    qv: Tensor | None = None
    descales: tuple[Tensor | None, ...] = None, None, None
    score_mod: ScoreMod | None = None
    mask_mod: MaskMod | None = None
    out: Tensor | None = None
    wants_lse = False
    wants_probabilities = False

    def __init__(
        self,
        op: str,
        dropout_p: float,
        softmax_scale: float | None,
        causal: bool,
        window_size: Any,
        softcap: float | None,
        alibi_slopes: Tensor | None,
        deterministic: bool,
        return_attn_probs: bool,
        keywords: dict[str, Any],
    ) -> None:
        self.op, self.scale, self.deterministic = op, softmax_scale, bool(deterministic)
        if type(window_size) is not tuple or window_size != NO_WINDOW:
            self.window = _checked_window(op, window_size)
        if causal:
            self.window = self.window[0], 0
        if (
            dropout_p == 0
            and alibi_slopes is None
            and not (softcap or return_attn_probs or keywords)
        ):
            return
        require_probability(op, dropout_p)
        self.is_plain = False
        self.dropout_p = float(dropout_p)
        self.softcap = _checked_softcap(op, softcap) if softcap else None
        self.slopes = alibi_slopes
        self.wants_probabilities = bool(return_attn_probs)
        for name, value in keywords.items():
            self._take(name, value)

    def _take(self, name: str, value: Any) -> None:
        if name in _SINK_NAMES:
            if value is not None and self.sinks is not None:
                raise ValueError(f"{self.op}: pass one of {', '.join(_SINK_NAMES)}, got several")
            self.sinks = self.sinks if value is None else value
        elif name in _DESCALES:
            place = _DESCALES.index(name)
            self.descales = *self.descales[:place], value, *self.descales[place + 1 :]
        elif name == "attention_chunk":
            self.chunk = 0 if value is None else checked_size(self.op, name, value)
        elif name == "return_softmax_lse":
            self.wants_lse = bool(value)
        elif name == "score_mod":
            require_mods(self.op, value, None)
            self.score_mod = value
        elif name == "mask_mod":
            require_mods(self.op, None, value)
            self.mask_mod = value
        elif name == "out":
            self.out = value
        elif name == "qv":
            self.qv = value
        elif name not in _TUNING:
            raise TypeError(f"{self.op}: got an unexpected keyword argument {name!r}")

    def result_count(self) -> int:
        """Whether the kernel must give the output alone, or the LSE too."""
        return 2 if self.wants_lse or self.wants_probabilities or self.sinks is not None else 1

    def require_fit(self, q: Tensor, v: Tensor, batch: int) -> None:
        """Checks the tensors among the options against the operands."""
        if self.slopes is not None:
            self._require_tensor("alibi_slopes", self.slopes, q, [q.size(-2)], [batch, q.size(-2)])
        if self.sinks is not None:
            self._require_tensor("sinks", self.sinks, q, [q.size(-2)])
        if self.qv is not None:
            self._require_tensor("qv", self.qv, q, [*q.shape[:-1], v.size(-1)])
        if self.out is not None:
            self._require_tensor("out", self.out, q, [*q.shape[:-1], v.size(-1)])
            if self.out.dtype != q.dtype:
                raise ValueError(f"{self.op}: out must be {q.dtype}, got {self.out.dtype}")
        if self.qv is not None and v.dtype in FLOAT8:
            raise NotImplementedError(f"{self.op}: qv is not implemented for float8 values")
        if v.dtype not in FLOAT8:
            # As in FlashAttention-3, descales are read only for float8. vLLM passes a layer's
            # whatever the cache's dtype is, and they need not be 1.
            self.descales = Options.descales
        for name, scale in zip(_DESCALES, self.descales, strict=True):
            if scale is not None:
                self._require_descale(name, scale, q, v, batch)

    def _require_descale(self, name: str, scale: Tensor, q: Tensor, v: Tensor, batch: int) -> None:
        require_tensor(self.op, name, scale)
        shapes = [[v.size(-2)], [batch, v.size(-2)]] if scale.dim() else [[]]
        self._require_tensor(name, scale, q, *shapes)
        if scale.dtype != torch.float32:
            raise ValueError(f"{self.op}: {name} must be float32, got {scale.dtype}")

    def read_tensors(self) -> tuple[Tensor | None, ...]:
        """Those among the options that a result depends on."""
        return self.slopes, self.sinks, self.qv, *self.descales

    def _require_tensor(self, name: str, tensor: Tensor, q: Tensor, *shapes: list[int]) -> None:
        require_tensor(self.op, name, tensor)
        wanted = shapes[-1] if tensor.dim() > 1 else shapes[0]
        if list(tensor.shape) != wanted:
            raise wrong_layout(self.op, name, tensor, tuple(wanted))
        if tensor.device != q.device:
            raise on_another_device(self.op, name, tensor, q.device)

    def returned(self, results: Sequence[Tensor], probabilities: Tensor | None = None) -> Any:
        """What the call returns, given what the kernel did."""
        output = results[0]
        lse: Tensor | None = results[self.result_count() - 1]
        if self.sinks is not None:
            wants_lse = self.wants_lse or self.wants_probabilities
            output, lse = with_sinks(output.transpose(-3, -2), results[1], self.sinks, wants_lse)
            output = output.transpose(-3, -2)
        output = output.contiguous() if self.out is None else self.out.copy_(output)
        if self.wants_probabilities:
            return output, lse, output.new_empty(0) if probabilities is None else probabilities
        return (output, lse) if self.wants_lse else output


def _checked_window(op: str, window_size: Any) -> tuple[int, int]:
    if window_size is None:
        return NO_WINDOW
    try:
        left, right = window_size
        return _side(left), _side(right)
    except (TypeError, ValueError):
        raise ValueError(f"{op}: window_size must be two ints, got {window_size!r}") from None


def _side(size: Any) -> int:
    """It may be None, as in FlashAttention-4, or an element of a tensor."""
    if size is None:
        return UNBOUNDED
    keys: int = size if isinstance(size, (int, torch.SymInt)) else operator.index(size)  # type: ignore[assignment]
    return keys if 0 <= keys < _WIDEST_WINDOW else UNBOUNDED


def _checked_softcap(op: str, softcap: float) -> float | None:
    if not isinstance(softcap, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{op}: softcap must be a number, got {type(softcap).__name__}")
    if not softcap < math.inf:
        raise ValueError(f"{op}: softcap must be finite, got {softcap}")
    return float(softcap) if softcap > 0 else None
