"""Recurrent layers whose state can be reset inside a sequence."""

from ._advantages import gae, vtrace
from ._modules import GRU, LSTM, RNN
from ._precision import get_precision, resolve_precision, set_precision

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "gae",
    "get_precision",
    "resolve_precision",
    "set_precision",
    "vtrace",
]
