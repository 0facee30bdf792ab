"""Follows transformers, which names and groups some tensors differently in a file and in a model.

Any other model's names are left as they are. transformers is imported only if it built the model.
"""

import copy
import dataclasses
import re
import sys
from typing import Any, cast

from torch import Tensor, nn

from ._archive import CheckpointError
from ._formats import dequantize, take_scale, take_weight
from ._manifest import Manifest

_LOADING = "transformers.core_model_loading"
# Stored beside a weight or in its place. transformers' rules know only the weight.
_WEIGHT_PARTS = (
    *("weight", "values", "meta", "compressed", "bitmask", "shape"),
    *("weight_scale", "weight_zero_point", "input_scale", "input_zero_point"),
)
# Old checkpoints hold these, and models now compute them.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


class Naming:
    """Translates the keys of a checkpoint to those of one model."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = model
        self._state = {_as_weight(key): tensor for key, tensor in model.state_dict().items()}
        self._loading = cast(Any, sys.modules.get(_LOADING))
        self._applies = _LOADING in sys.modules and hasattr(type(model), "base_model_prefix")
        rules = []
        if self._applies:
            from transformers.conversion_mapping import get_model_conversion_mapping

            rules = get_model_conversion_mapping(model)
        self._renamings = [x for x in rules if isinstance(x, self._loading.WeightRenaming)]
        self._converters = [x for x in rules if isinstance(x, self._loading.WeightConverter)]

    def current(self, key: str) -> str:
        """A key from the state dict of a model with another head, or of an older transformers."""
        if not self._applies or _as_weight(key) in self._state:
            return key
        return _like(key, self._rename(_as_weight(key), [])[0])

    def update(self, manifest: Manifest) -> Manifest:
        """With its layers and aliases under their current names."""
        layers = {
            self.current(f"{name}.weight").removesuffix(".weight"): settings
            for name, settings in manifest.layers.items()
        }
        aliases = {self.current(key): self.current(to) for key, to in manifest.aliases.items()}
        return dataclasses.replace(manifest, layers=layers, aliases=aliases)

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Renames, fuses and splits the tensors of a file as `from_pretrained` would."""
        if not self._applies:
            return tensors
        remaining, converted, pending = dict(tensors), {}, {}
        for key in sorted(tensors, key=self._loading.dot_natural_key):
            target, pattern = self._rename(_as_weight(key), self._converters)
            if key not in remaining or (target not in self._state and self._is_ignored(target)):
                continue
            if pattern is None:
                if (name := _like(key, target)) in converted:
                    raise CheckpointError(f"the checkpoint holds {name} twice, once as {key}")
                converted[name] = remaining.pop(key)
                continue
            if target not in pending:
                rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
                pending[target] = copy.deepcopy(rule)
            tensor = _take_whole(remaining, key, self._state[target])
            pending[target].add_tensor(target, _as_weight(key), pattern, tensor)
        for target, converter in pending.items():
            converted |= self._run(converter, target)
        return converted

    def _rename(self, key: str, converters: list[Any]) -> tuple[str, str | None]:
        """The model's key, and the pattern of the converter that has to make its tensor."""
        prefix = self._model.base_model_prefix
        for rules in ((self._renamings, converters), ([], [])):
            target, pattern = self._loading.rename_source_key(key, *rules, prefix, self._state)
            if target in self._state:
                return target, pattern
        return key, None

    def _is_ignored(self, key: str) -> bool:
        patterns = (*_OBSOLETE, *(self._model._keys_to_ignore_on_load_unexpected or ()))
        return any(re.search(pattern, key) for pattern in patterns)

    def _run(self, converter: Any, target: str) -> dict[str, Tensor]:
        try:
            made = converter.convert(target, model=self._model, config=self._model.config)
        except (LookupError, RuntimeError, ValueError) as error:
            raise CheckpointError(f"the parts of {target} do not fit together: {error}") from error
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def _take_whole(tensors: dict[str, Tensor], key: str, target: Tensor) -> Tensor:
    """The tensor that `key` is part of. Quantised weights cannot be fused or split as they are."""
    if key.rpartition(".")[2] not in _WEIGHT_PARTS:
        return tensors.pop(key)
    prefix = _as_weight(key).removesuffix("weight")
    weight = take_weight(tensors, prefix, None)
    weight = dequantize(weight, take_scale(tensors, prefix, weight))
    # Experts are the bulk of a model, and would not fit in float32. Matrices may be packed next.
    return weight.to(target.dtype) if target.ndim > 2 else weight


def _as_weight(key: str) -> str:
    module, dot, leaf = key.rpartition(".")
    return f"{module}{dot}weight" if leaf in _WEIGHT_PARTS else key


def _like(key: str, renamed: str) -> str:
    """What `key` becomes, given what `_as_weight(key)` became."""
    if key == _as_weight(key):
        return renamed
    return renamed.removesuffix("weight") + key.rpartition(".")[2]
