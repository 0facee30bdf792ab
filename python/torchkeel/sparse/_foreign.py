"""Finds the 2:4 layers in another library's checkpoint."""

import logging

from torch import Tensor

from ._archive import CheckpointError
from ._dense import is_conv1d, quantizable
from ._formats import FLOAT_DTYPES, dequantize, take, take_scale, take_weight
from ._functions import FP8_DTYPES, quantize_rows
from ._linear import SparseLinear
from ._pruning import is_two_of_four
from ._sites import ExpertSite, Site
from ._state import prefix_of

# For a server that keeps attention's operands in FP8. The weights do not depend on them.
ATTENTION_SCALES = (
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
    *("q_zero_point", "k_zero_point", "v_zero_point"),
)
_logger = logging.getLogger("torchkeel.sparse")


def foreign_layers(sites: list[Site], tensors: dict[str, Tensor]) -> dict[Site, SparseLinear]:
    """The layers that are 2:4. The weights of the others go back into `tensors`, dequantised."""
    layers, reasons = {}, []
    for site in sites:
        shape, device = site.shape, site.device
        if isinstance(site, ExpertSite) and site.name in tensors:
            _flatten_experts(site, tensors)
        stored = [
            prefix
            for prefix in map(prefix_of, site.names)
            if any(prefix + key in tensors for key in ("weight", "compressed", "bitmask", "values"))
        ]
        if not stored:
            continue  # It may be tied to a tensor that is there. If not, it is found missing later.
        prefix, transposed = stored[0], is_conv1d(site.layer)
        if prefix + "values" in tensors:
            raise CheckpointError(f"{prefix}values needs the format version that save writes")
        weight = take_weight(tensors, prefix, shape[::-1] if transposed else shape)
        weight = weight.T if transposed else weight
        scale = take_scale(tensors, prefix, weight)
        if why_not := site.why_not or _why_not_sparse(weight):
            if isinstance(site.layer, SparseLinear):
                raise CheckpointError(f"{prefix}weight must fit a sparse layer: {why_not}")
            _logger.info("%r stays dense: %s", site.name, why_not)
            reasons.append(f"{prefix}weight stays dense because {why_not}")
            weight = dequantize(weight, scale)
            if isinstance(site, ExpertSite):
                # Experts are the bulk of a model, and would not fit in float32.
                weight = weight.to(site.layer.get_parameter("weight").dtype)
                weights = weight.reshape(site.module.num_experts, -1, shape[1])
                tensors[site.name] = weights.mT if site.module.is_transposed else weights
            else:
                tensors[prefix + "weight"] = weight.T if transposed else weight
            continue
        weight = weight.to(device)
        if scale is None:
            weight, scale = quantize_rows(quantizable(weight))
            if not scale.isfinite().all():
                raise CheckpointError(f"{prefix}weight must be finite")
        layers[site] = SparseLinear.from_quantized(weight, scale)
        for alias in stored[1:]:
            tensors.pop(alias + "weight", None)
    if reasons and not layers:
        raise CheckpointError(
            f"the checkpoint must have a 2:4 layer, but {reasons[0]}; "
            "sparsify_ prunes a dense model"
        )
    return layers


def _flatten_experts(site: ExpertSite, tensors: dict[str, Tensor]) -> None:
    """Stores a fused weight, and its scale, as those of one tall linear layer."""
    experts, (rows, columns), is_transposed = (
        site.module.num_experts,
        site.shape,
        site.module.is_transposed,
    )
    shape = (columns, rows // experts) if is_transposed else (rows // experts, columns)
    weights = take(tensors, site.name, (experts, *shape), (*FP8_DTYPES, *FLOAT_DTYPES))
    tensors[f"{site.name}.weight"] = (weights.mT if is_transposed else weights).flatten(0, 1)
    if (scale := f"{site.name}.weight_scale") in tensors:
        tensors[scale] = tensors[scale].flatten()


def _why_not_sparse(weight: Tensor) -> str | None:
    if not is_two_of_four(weight):
        return "it is not 2:4"
    # Packing would freeze a weight that starts at zero, such as an adapter's.
    return None if weight.itemsize == 1 or weight.any() else "it is all zeros"
