"""Fast C++ and CUDA operators for PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from torchkeel import _native as _native
from torchkeel._faults import check as check

if TYPE_CHECKING:
    from torchkeel import attention as attention
    from torchkeel import cache as cache
    from torchkeel import distributed as distributed
    from torchkeel import doctor as doctor
    from torchkeel import env as env
    from torchkeel import flash_attn as flash_attn
    from torchkeel import image as image
    from torchkeel import rnn as rnn
    from torchkeel import sparse as sparse
    from torchkeel import topology as topology

__all__ = ["check"]
__version__ = "0.1.0"

# Imported on first use, so that nobody pays for a family that they do not call.
_FAMILIES = (
    "attention",
    "cache",
    "distributed",
    "doctor",
    "env",
    "flash_attn",
    "image",
    "rnn",
    "sparse",
    "topology",
)


def __getattr__(name: str) -> ModuleType:
    if name in _FAMILIES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
