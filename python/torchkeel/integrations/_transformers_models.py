"""Adapts the code of models that decide by the name of the attention implementation."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ._transformers_mask import NAME, PREFIX
from ._transformers_packing import is_of_media

_IS_FLASH = "is_flash_attention_requested"
_logger = logging.getLogger("torchkeel.integrations")


@functools.cache
def adapt_models_on_use() -> None:
    """transformers imports each model when it is first used, and has no hook for that. So this
    wraps the check of the implementation's name, which a model makes before it builds its layers.
    """
    check: Callable[..., str] = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def check_and_adapt(model: PreTrainedModel, *arguments: Any, **options: Any) -> str:
        name = check(model, *arguments, **options)
        if name == NAME:
            for kind in type(model).__mro__:
                names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
                _fill_tables(names)
                _pack_towers(names)
        return name

    PreTrainedModel.get_correct_attn_implementation = check_and_adapt


def _pack_towers(names: dict[str, Any]) -> None:
    """A tower such as Qwen2.5-VL's gives flash-attn all its images or windows in one packed call,
    and any other implementation one call for each. This has it take ours for flash-attn.
    """
    is_flash = names.get(_IS_FLASH)
    if is_flash is None or hasattr(is_flash, "knows_torchkeel"):
        return
    if not any(map(_packs_for_flash, names.values())):
        return

    def takes_packed(config: Any = None, *arguments: Any, **options: Any) -> bool:
        is_ours = config is not None and config._attn_implementation == NAME
        return (is_ours and is_of_media(config)) or is_flash(config, *arguments, **options)

    takes_packed.knows_torchkeel = True  # type: ignore[attr-defined]
    names[_IS_FLASH] = takes_packed


def _packs_for_flash(layer: object) -> bool:
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        return False
    code = getattr(inspect.unwrap(layer.forward), "__code__", None)
    if code is None or _IS_FLASH not in code.co_names:
        return False
    return "cu_seqlens" in inspect.signature(layer.forward).parameters


def _fill_tables(names: dict[str, Any]) -> None:
    """Some models look their attention class up in a table."""
    for name, table in names.items():
        is_table = name.endswith("ATTENTION_CLASSES") and isinstance(table, dict)
        if is_table and "eager" in table and NAME not in table:
            table[NAME] = table.get("sdpa", table["eager"])
            _logger.warning(
                "%s: %s computes attention itself, so its layers do not use torchkeel",
                PREFIX,
                table[NAME].__name__,
            )
