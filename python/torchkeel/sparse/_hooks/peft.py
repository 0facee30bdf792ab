"""peft's LoRA around a `SparseLinear`.

An adapter means what it means around a dense layer, so its files serve both. Its product is not
2:4, and FP8 would round much of it away, so merging it gives a dense layer.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from peft.tuners import lora, tuners_utils
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from torchkeel.sparse._dense import output_heads
from torchkeel.sparse._grouped import GroupedSparseLinear
from torchkeel.sparse._linear import SparseLinear

_WEIGHTLESS_INITS = (True, False, "gaussian")  # The others read or change the dense weight.


class SparseLoraLinear(lora.Linear):  # type: ignore[misc]
    """While an adapter is merged, a dense copy stands in for the sparse base layer."""

    base_layer: Any
    _unmerged: tuple[SparseLinear, ...] = ()  # In a tuple, to keep it out of the state dict.

    def update_layer(self, *args: Any, config: Any, **kwargs: Any) -> None:
        variant = self.resolve_lora_variant(config=config)
        if variant is not None or config.init_lora_weights not in _WEIGHTLESS_INITS:
            got = type(variant).__name__ if variant else repr(config.init_lora_weights)
            raise ValueError(
                "SparseLinear: an adapter must be plain LoRA, with an init_lora_weights of "
                f"{_WEIGHTLESS_INITS}, got {got}"
            )
        super().update_layer(*args, config=config, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if isinstance(sparse := self.base_layer, SparseLinear):
            warnings.warn(
                "SparseLinear: merging an adapter makes its layer dense. After merge_and_unload, "
                "sparsify_(model, calibration=...) prunes it again",
                stacklevel=1,  # The same place for every layer, so that it is shown once.
            )
            self._unmerged, self.base_layer = (sparse,), _to_dense(sparse)
            self.fan_in_fan_out = sparse._replaces_conv1d
        try:
            super().merge(safe_merge, adapter_names)
        finally:
            self._restore_unless_merged()

    def unmerge(self) -> None:
        super().unmerge()
        self._restore_unless_merged()

    def _restore_unless_merged(self) -> None:
        if self._unmerged and not self.merged:
            (sparse,), dense = self._unmerged, self.base_layer
            sparse.bias = dense.bias
            self._unmerged, self.base_layer = (), sparse.to(dense.weight.device)

    def _get_in_out_features(self, layer: SparseLinear) -> tuple[int, int]:
        return layer.in_features, layer.out_features


def install() -> None:
    """peft has no registry of layers but one for each `LoraConfig`, which its files do not keep."""
    # Under this name peft looks for a quantised weight, to put adapters on its device.
    SparseLinear.qweight = property(lambda layer: layer.values.view(torch.uint8))  # type: ignore[attr-defined]
    _wrap("dispatch_default", lora.model, _dispatch)
    _wrap("_maybe_include_all_linear_layers", tuners_utils, _expand_all_linear)
    ModulesToSaveWrapper.update = functools.partialmethod(
        _copy_to_train, ModulesToSaveWrapper.update
    )


def is_plain_lora(layer: Any) -> bool:
    return type(layer) is lora.Linear and not layer.lora_variant


def _wrap(name: str, home: ModuleType, wrapper: Callable[..., Any]) -> None:
    """Puts `wrapper` around a function, in every module of peft that has imported it."""
    original = getattr(home, name)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("peft.") and vars(module).get(name) is original:
            setattr(module, name, functools.partial(wrapper, original))


def _dispatch(original: Callable[..., Any], target: nn.Module, *args: Any, **kwargs: Any) -> Any:
    is_ours = type(target) is SparseLinear  # A sharded layer is left for peft to refuse.
    return (SparseLoraLinear if is_ours else original)(target, *args, **kwargs)


def _expand_all_linear(original: Callable[..., Any], config: Any, model: nn.Module) -> Any:
    """`target_modules="all-linear"` would pass over the sparse layers without a word."""
    wants_all = str(getattr(config, "target_modules", None)).lower() == "all-linear"
    config = original(config, model)
    if wants_all:
        heads = output_heads(model)
        config.target_modules |= {
            name.removesuffix(".base_layer")
            for name, layer in model.named_modules()
            if isinstance(layer, SparseLinear) and layer not in heads
            if not isinstance(layer, GroupedSparseLinear)
        }
    return config


def _copy_to_train(
    wrapper: Any, original: Callable[..., Any], adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    """peft trains a copy of each of `modules_to_save`. A sparse one would learn only its bias."""
    original(wrapper, adapter_name, *args, **kwargs)
    copies = wrapper.modules_to_save
    for name, layer in list(copies[adapter_name].named_modules(prefix=adapter_name)):
        if type(layer) is SparseLinear:
            is_trained = adapter_name in wrapper.active_adapters
            copies.set_submodule(name, _to_dense(layer).requires_grad_(is_trained))


def _to_dense(sparse: SparseLinear) -> nn.Module:
    """A frozen layer of the kind and dtype that the sparse one stands for."""
    weight = sparse.dequantize(sparse._dense_dtype)
    with torch.device("meta"):
        if sparse._replaces_conv1d:
            dense, weight = Conv1D(sparse.out_features, sparse.in_features), weight.T.contiguous()
        else:
            dense = nn.Linear(sparse.in_features, sparse.out_features)
    dense.weight, dense.bias = nn.Parameter(weight, requires_grad=False), sparse.bias
    layer: nn.Module = dense.train(sparse.training)
    return layer
