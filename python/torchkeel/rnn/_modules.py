"""`LSTM`, `GRU` and `RNN`: torch.nn's signatures, with resets."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from ._base import Recurrent
from ._checks import refuse_projection

_Sequences = TypeVar("_Sequences", Tensor, PackedSequence)


class LSTM(Recurrent):
    """`torch.nn.LSTM`, whose state can be reset inside a sequence.

    `precision` is how a GPU multiplies float32 matrices: "ieee", "tf32x3", "tf32", or "auto", which
    leaves it to `set_precision`, `TORCHKEEL_RNN_PRECISION` and torch's flags, in that order.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        precision: str = "auto",
    ) -> None:
        shared = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("LSTM", *shared, proj_size, device, dtype, precision=precision)

    def forward(
        self,
        input: _Sequences,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        resets: Tensor | None = None,
        reset_states: tuple[Tensor, Tensor] | None = None,
        all_states: bool = False,
    ) -> tuple[_Sequences, tuple[Tensor, Tensor]]:
        """Returns `output, (h_n, c_n)`, as torch's layer does.

        Args:
            resets: The input's shape without its last dimension. A nonzero `resets[t]` is a
                boundary between steps `t - 1` and `t`, which no state or gradient crosses.
            reset_states: The hidden and cell states that enter at a boundary in place of zeros,
                each `[*resets.shape, layers * directions, size]`.
            all_states: Returns the states after every step, in that shape, in place of the last.
        """
        return self._run(input, hx, resets, reset_states, all_states)


class GRU(Recurrent):
    """`torch.nn.GRU`, whose state can be reset inside a sequence. `precision` is as in `LSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        proj_size: int = 0,
        precision: str = "auto",
    ) -> None:
        refuse_projection("GRU", proj_size)
        shared = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", *shared, 0, device, dtype, precision=precision)

    def forward(
        self,
        input: _Sequences,
        hx: Tensor | None = None,
        *,
        resets: Tensor | None = None,
        reset_states: Tensor | None = None,
        all_states: bool = False,
    ) -> tuple[_Sequences, Tensor]:
        """Returns `output, h_n`. The arguments are those of `LSTM`, with a tensor for each pair."""
        output, (hidden, _) = self._run(input, hx, resets, reset_states, all_states)
        return output, hidden


class RNN(Recurrent):
    """`torch.nn.RNN`, whose state can be reset inside a sequence. `precision` is as in `LSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        proj_size: int = 0,
        precision: str = "auto",
    ) -> None:
        refuse_projection("RNN", proj_size)
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
        mode = f"RNN_{nonlinearity.upper()}"
        shared = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(mode, *shared, 0, device, dtype, precision=precision)
        self.nonlinearity = nonlinearity

    def forward(
        self,
        input: _Sequences,
        hx: Tensor | None = None,
        *,
        resets: Tensor | None = None,
        reset_states: Tensor | None = None,
        all_states: bool = False,
    ) -> tuple[_Sequences, Tensor]:
        """Returns `output, h_n`. The arguments are those of `GRU`."""
        output, (hidden, _) = self._run(input, hx, resets, reset_states, all_states)
        return output, hidden
