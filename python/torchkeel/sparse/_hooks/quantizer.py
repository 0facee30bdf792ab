"""Lets `from_pretrained` load the folder of a sparse model, through transformers' quantizers.

The model is still on the meta device when its layers are replaced, so no dense weight is built.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils
from transformers.core_model_loading import WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchkeel.sparse import _archive
from torchkeel.sparse._archive import CheckpointError
from torchkeel.sparse._checkpoint import own_layers
from torchkeel.sparse._manifest import Manifest
from torchkeel.sparse._naming import Naming
from torchkeel.sparse._sites import find_sites

_METHOD = "torchkeel"


@functools.cache  # transformers refuses a second registration.
def register_sparse_format() -> None:
    register_quantization_config(_METHOD)(SparseConfig)
    register_quantizer(_METHOD)(SparseQuantizer)
    report = modeling_utils.log_state_dict_report
    modeling_utils.log_state_dict_report = functools.partial(_refuse_lost_layers, report)


def _refuse_lost_layers(report: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """If a folder does not name the method, its sparse layers would become random dense ones."""
    unexpected = set(getattr(kwargs.get("loading_info"), "unexpected_keys", ()))
    for layer in (key.removesuffix(".meta") for key in unexpected if key.endswith(".meta")):
        if {f"{layer}.values", f"{layer}.weight_scale"} <= unexpected:
            raise CheckpointError(
                f"from_pretrained: {layer} is sparse, but the folder does not say so. Make the "
                "same layers sparse in a new model, give it the folder's tensors with "
                "load_state_dict, and save it again"
            )
    return report(*args, **kwargs)


class SparseConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """It only names the method. The files' manifest describes the layers."""

    def __init__(self, quant_method: str = _METHOD) -> None:
        self.quant_method = quant_method


class SparseQuantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # So it loads sparse models, and never prunes a dense one.
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """The tensors were saved as the model holds them, so none is fused or split again."""
        return [rule for rule in conversions if not isinstance(rule, WeightConverter)]

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        with _archive.errors_of("from_pretrained"), torch.device("cpu"):
            stored, metadata = _archive.read_files(map(Path, checkpoint_files or ()))
            if (manifest := Manifest.from_metadata(metadata)) is None:
                raise CheckpointError(
                    f'quant_method="{_METHOD}" needs the files that save_pretrained writes for a '
                    f"sparse model, got {checkpoint_files}"
                )
            manifest.verify(stored)
            sites, meta = find_sites(model), torch.device("meta")
            naming = Naming(model, sites)
            tensors = {naming.current(key): x for key, x in manifest.state_dict(stored).items()}
            self._layers = own_layers(sites, tensors, naming.update(manifest), meta)
        for site, layer in self._layers.items():
            # Many models initialise `layer.weight` from the module around it, even once loaded.
            vars(layer)["weight"] = site.layer.weight
            site.replace(layer)
        placeholders = {re.escape(key) + "$" for site in self._layers for key in site.weight_keys}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *placeholders}

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """Leaves a model like one from `sparsify_`, which can be cast, trained and saved again."""
        for layer in self._layers.values():
            del layer.weight
        self.remove_quantization_config(model)
        return model


class SparseWriter(SparseQuantizer):
    """Serves one call of `save_pretrained`, in which only a quantizer can add to the metadata."""

    def __init__(self, state: dict[str, Tensor], manifest: Manifest) -> None:
        super().__init__(SparseConfig())
        self._state, self._manifest = state, manifest

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return self._state, self._manifest.to_metadata()
