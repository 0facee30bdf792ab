"""Answers the `kernels` package's requests for flash-attn, which it would download from the Hub."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import hopper

FLASH_ATTN_2 = ("kernels-community/flash-attn", "kernels-community/flash-attn2")
FLASH_ATTN_3 = ("kernels-community/flash-attn3", "varunneal/flash-attention-3")

_served: dict[str, ModuleType] = {}  # By repository.


@functools.cache
def flash_attn_3_repository() -> ModuleType:
    """Such a repository has the functions both at its top and in `flash_attn_interface`."""
    module = ModuleType("flash_attn3", hopper.__doc__)
    vars(module).update({name: getattr(hopper, name) for name in hopper.__all__})
    vars(module)["flash_attn_interface"] = hopper
    return module


def serve(repositories: tuple[str, ...], module: ModuleType) -> None:
    """Does nothing unless `kernels` is installed."""
    if "kernels" not in sys.modules and importlib.util.find_spec("kernels") is None:
        return
    _served.update(dict.fromkeys(repositories, module))
    kernels = importlib.import_module("kernels")
    _answer(kernels, "get_kernel", _served.__getitem__)
    _answer(kernels, "has_kernel", _served.__contains__)


def _answer(kernels: ModuleType, name: str, answer: Callable[[str], object]) -> None:
    original = getattr(kernels, name, None)  # A program may have a module of its own by that name.
    if original is None or hasattr(original, "knows_torchkeel"):
        return

    @functools.wraps(original)
    def choose(repo_id: str, *arguments: Any, **options: Any) -> Any:
        return answer(repo_id) if repo_id in _served else original(repo_id, *arguments, **options)

    choose.knows_torchkeel = True  # type: ignore[attr-defined]
    setattr(kernels, name, choose)
