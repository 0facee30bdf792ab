"""Chooses how a GPU multiplies a layer's float32 matrices."""

import os
from types import ModuleType

import torch

from torchkeel._internals import fp32_precision, is_cudnn_enabled

_MODES = ("auto", "ieee", "tf32x3", "tf32")
_VARIABLE = "TORCHKEEL_RNN_PRECISION"

# NVIDIA's libraries read this once, and then ignore torch's flags.
_TF32_IS_FORBIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
_HAS_CUDNN = torch.backends.cudnn.is_available()  # type: ignore[no-untyped-call]

_chosen: str | None = None


def set_precision(mode: str | None) -> None:
    """Sets the mode of every layer whose own is "auto". None undoes that."""
    global _chosen
    _chosen = None if mode is None else checked("set_precision", "mode", mode)


def get_precision() -> str:
    """The mode given to `set_precision`, else `TORCHKEEL_RNN_PRECISION`, else "auto"."""
    return _chosen or checked("torchkeel.rnn", _VARIABLE, _settings.variable)


def resolve_precision(mode: str = "auto") -> str:
    """What a float32 layer with `precision=mode` would now use on a GPU: never "auto"."""
    if mode == "auto":
        mode = get_precision()
    if mode == "auto":
        return "tf32" if _settings.torch_allows_tf32 else "ieee"
    return checked("torchkeel.rnn", "precision", mode)


def checked(op: str, name: str, mode: str) -> str:
    if mode not in _MODES:
        raise ValueError(f"{op}: {name} must be 'auto', 'ieee', 'tf32x3' or 'tf32', got {mode!r}")
    return mode


class _Settings(ModuleType):
    """A module, since Dynamo guards on its attributes, and so recompiles when a setting changes."""

    @property
    def variable(self) -> str:
        return os.environ.get(_VARIABLE) or "auto"

    @property
    def torch_allows_tf32(self) -> bool:
        """Whether torch.nn's layers may use TF32. The older flags write to these settings too."""
        uses_cudnn = _HAS_CUDNN and is_cudnn_enabled()
        setting = fp32_precision("cuda", "rnn" if uses_cudnn else "matmul")
        return setting == "tf32" and not _TF32_IS_FORBIDDEN


_settings = _Settings("settings")
