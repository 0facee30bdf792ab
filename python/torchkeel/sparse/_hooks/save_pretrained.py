"""Makes `save_pretrained` of a model with sparse layers write a checkpoint of ours.

Its folder is an ordinary one, with a manifest in each file and `quant_method="torchkeel"` in the
configuration. transformers skips a method that it does not know and fills missing weights at
random, but it does refuse a wrong shape. So each sparse layer gets a `weight` that fits no model.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import PreTrainedModel

from torchkeel.sparse._adapters import is_adapted
from torchkeel.sparse._grouped import GroupedSparseLinear
from torchkeel.sparse._linear import SparseLinear
from torchkeel.sparse._manifest import Manifest
from torchkeel.sparse._state import require_memory, require_whole_tensors
from torchkeel.sparse._trainable import TrainableSparseLinear, kept_by


def install() -> None:
    original = PreTrainedModel.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, TrainableSparseLinear) for module in self.modules()):
            call = inspect.signature(original).bind(self, *args, **kwargs)
            call.arguments["state_dict"] = _with_pruned_masters(
                self, call.arguments.get("state_dict")
            )
            args, kwargs = call.args[1:], call.kwargs
        is_sparse = any(isinstance(module, SparseLinear) for module in self.modules())
        saves_only_adapters = getattr(self, "_hf_peft_config_loaded", False)
        if is_sparse and not saves_only_adapters:
            return _save_sparse(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    PreTrainedModel.save_pretrained = save_pretrained


def _save_sparse(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Not above, so that an unsuitable version of transformers fails here and writes nothing.
    from .quantizer import SparseWriter

    call = inspect.signature(original).bind(model, *args, **kwargs)
    if call.arguments.setdefault("save_original_format", False):
        raise ValueError(
            "save_pretrained: save_original_format must be False for a sparse model, whose "
            "packed weights cannot be fused or split, got True"
        )
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "save_pretrained: a sparse model must have no other quantisation, "
            f"got {type(model.hf_quantizer).__name__}"
        )
    if any(map(is_adapted, model.modules())):
        raise ValueError(
            "save_pretrained: the model must have no adapters, which from_pretrained could not "
            "place. Call it on the PeftModel to save them, or unload or merge them first"
        )
    state = _stored_state(model, call.arguments.get("state_dict"))
    writer = SparseWriter(state, Manifest.of(model, state))
    with (
        _lent(model, "hf_quantizer", writer),
        _lent(model.config, "quantization_config", writer.quantization_config),
    ):
        return original(*call.args, **call.kwargs)


def _with_pruned_masters(model: Any, given: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """`from_pretrained` loads them dense, and would use what an optimiser left in pruned places."""
    state = dict(model.state_dict() if given is None else given)
    require_whole_tensors(state, "save_pretrained")
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, TrainableSparseLinear) and (key := f"{name}.weight") in state:
            kept = kept_by(layer.meta, layer.out_features, layer.in_features).to(state[key].device)
            is_stray = ~(kept.T if layer.transposed else kept) & (state[key] != 0)
            if is_stray.any():
                state[key] = state[key].masked_fill(is_stray, 0)
    return state


def _stored_state(model: Any, given: dict[str, Tensor] | None) -> dict[str, Tensor]:
    whole = model.state_dict() if given is None else given
    unsaved = model._keys_to_ignore_on_save or ()
    state = {key: tensor for key, tensor in whole.items() if key not in unsaved}
    require_whole_tensors(state, "save_pretrained")
    require_memory(state, "save_pretrained")
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, SparseLinear):
            continue
        dense = name if isinstance(module, GroupedSparseLinear) else f"{name}.weight"
        state[dense] = torch.zeros(1, dtype=torch.uint8, device="cpu")
        if (key := f"{name}.values") in state:
            # As bytes, since from_pretrained casts the floats of some modules to float32.
            state[key] = state[key].view(torch.uint8)
    return state


@contextlib.contextmanager
def _lent(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for a while. Other models may share the configuration."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
