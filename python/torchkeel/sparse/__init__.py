"""Linear layers whose weights are FP8 and 2:4 sparse."""

from ._archive import CheckpointError
from ._checkpoint import load_, save
from ._experts import SparseExperts
from ._functions import compress, decompress, quantize_rows, scaled_linear
from ._linear import SparseLinear
from ._recover import recover_
from ._sparsify import sparsify_
from ._trainable import TrainableSparseLinear

__all__ = [
    "CheckpointError",
    "SparseExperts",
    "SparseLinear",
    "TrainableSparseLinear",
    "compress",
    "decompress",
    "load_",
    "quantize_rows",
    "recover_",
    "save",
    "scaled_linear",
    "sparsify_",
]
