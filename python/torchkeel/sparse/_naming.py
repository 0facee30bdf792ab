"""Follows transformers, which names and groups some tensors differently in a file and in a model.

Any other model's names are left as they are. transformers is imported only if it built the model.
"""

import copy
import dataclasses
import re
import sys
from typing import Any, cast

import torch
from torch import Tensor, nn

from ._archive import CheckpointError
from ._formats import dequantize, take_scale, take_weight
from ._manifest import Manifest
from ._sites import ExpertSite, Site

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

    def __init__(self, model: nn.Module, sites: list[Site]) -> None:
        self._model: Any = model
        self._state = {_as_weight(key): tensor for key, tensor in model.state_dict().items()}
        self._experts = {name for x in sites if isinstance(x, ExpertSite) for name in x.names}
        for name in self._experts:  # Whether they are dense or sparse now, they may be the other.
            self._state[name] = self._state[f"{name}.weight"] = torch.empty(0)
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
        remaining, converted = dict(tensors), {}
        pending: dict[tuple[str, str], Any] = {}
        for key in sorted(tensors, key=self._loading.dot_natural_key):
            target, pattern = self._rename(_as_weight(key), self._converters)
            if key not in remaining or (target not in self._state and self._is_ignored(target)):
                continue
            if pattern is None:
                if (name := _like(key, target)) in converted:
                    raise CheckpointError(f"the checkpoint holds {name} twice, once as {key}")
                converted[name] = remaining.pop(key)
                continue
            rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
            for suffix, tensor in self._take_parts(remaining, key, target).items():
                if (target, suffix) not in pending:
                    pending[target, suffix] = copy.deepcopy(rule)
                pending[target, suffix].add_tensor(target, _as_weight(key), pattern, tensor)
        for (target, suffix), converter in pending.items():
            converted |= {key + suffix: x for key, x in self._run(converter, target).items()}
        return converted

    def _take_parts(self, tensors: dict[str, Tensor], key: str, target: str) -> dict[str, Tensor]:
        """The whole tensor that `key` is part of, by what follows `target` in its name.

        FP8 experts keep their bits, and their scales are fused beside them. Other quantised weights
        may be split in ways that their scales cannot follow.
        """
        if key.rpartition(".")[2] not in _WEIGHT_PARTS:
            return {"": tensors.pop(key)}
        prefix = _as_weight(key).removesuffix("weight")
        weight = take_weight(tensors, prefix, None)
        scale = take_scale(tensors, prefix, weight)
        if scale is not None and target in self._experts:
            return {"": weight, ".weight_scale": scale[:, None]}
        weight, held = dequantize(weight, scale), self._state[target]
        # Other 3-D weights would not fit in float32. Matrices may be packed next.
        return {"": weight.to(held.dtype) if held.ndim > 2 else weight}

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


def _as_weight(key: str) -> str:
    module, dot, leaf = key.rpartition(".")
    return f"{module}{dot}weight" if leaf in _WEIGHT_PARTS else key


def _like(key: str, renamed: str) -> str:
    """What `key` becomes, given what `_as_weight(key)` became."""
    if key == _as_weight(key):
        return renamed
    return renamed.removesuffix("weight") + key.rpartition(".")[2]
