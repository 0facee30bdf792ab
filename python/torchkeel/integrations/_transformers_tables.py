"""Models that look their attention class up in a table, by the implementation's name."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from ._transformers_mask import NAME, PREFIX

_logger = logging.getLogger("torchkeel.integrations")


@functools.cache
def fill_tables_on_use() -> None:
    """transformers imports each model when it is first used, and has no hook for that. So this
    wraps the check of the implementation's name, which a model makes before it builds its layers.
    """
    check: Callable[..., str] = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def check_and_fill(model: PreTrainedModel, *arguments: Any, **options: Any) -> str:
        name = check(model, *arguments, **options)
        if name == NAME:
            for kind in type(model).__mro__:
                _fill_tables(sys.modules.get(kind.__module__))
        return name

    PreTrainedModel.get_correct_attn_implementation = check_and_fill


def _fill_tables(module: object) -> None:
    for name, table in getattr(module, "__dict__", {}).items():
        is_table = name.endswith("ATTENTION_CLASSES") and isinstance(table, dict)
        if is_table and "eager" in table and NAME not in table:
            table[NAME] = table.get("sdpa", table["eager"])
            _logger.warning(
                "%s: %s computes attention itself, so its layers do not use torchkeel",
                PREFIX,
                table[NAME].__name__,
            )
