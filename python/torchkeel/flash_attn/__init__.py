"""flash-attn 2's functions, with its names, arguments and results, on torchkeel's kernels."""

from . import bert_padding, hopper, layers, ops
from ._install import install
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "hopper",
    "install",
    "layers",
    "ops",
]
# The release of flash-attn whose interface this is. Programs read it to learn what they may pass.
__version__ = "2.8.3"
