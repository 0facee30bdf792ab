"""Recognises peft's adapters in a model. peft is imported only if the model has some."""

import sys
from typing import Any

from torch import nn


def is_adapted(module: nn.Module) -> bool:
    """Whether peft has put this module around one of the model's layers."""
    return _is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def adapter_parts(model: nn.Module) -> set[nn.Module]:
    """The modules that adapters train: their own, and peft's copies of `modules_to_save`."""
    parts: set[nn.Module] = set()
    for module in model.modules():
        if is_adapted(module):
            parts |= set(module.modules()) - set(module.get_submodule("base_layer").modules())
        elif _is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
            parts |= set(module.modules())
    return parts


def why_not_under(parent: Any) -> str | None:
    """Why `parent`, if it is an adapted layer, needs its base layer to stay dense."""
    if not is_adapted(parent):
        return None
    if parent.merged:
        return "its adapter is merged, and could not be unmerged"
    from torchkeel.sparse._hooks.peft import is_plain_lora

    return None if is_plain_lora(parent) else "its adapter is not plain LoRA, and reads its weight"


def follow_base_layer(parent: nn.Module) -> None:
    """If `parent` is an adapted layer, fits it to its base layer, which has become sparse."""
    if is_adapted(parent):
        from torchkeel.sparse._hooks.peft import SparseLoraLinear

        parent.__class__ = SparseLoraLinear  # In place, since peft and optimisers refer to it.


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
