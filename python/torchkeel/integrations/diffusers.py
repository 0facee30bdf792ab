"""The attention back end `"torchkeel"` for the models of diffusers."""

import functools
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor

from torchkeel.attention import scaled_dot_product_attention

__all__ = ["register"]

_NAME = "torchkeel"


def register() -> None:
    """Lets `model.set_attention_backend` and `diffusers.attention_backend` take `"torchkeel"`."""
    _AttentionBackendRegistry.register(_new_member())(_attend)


@functools.cache
def _new_member() -> Any:
    """diffusers accepts only the members of this enum, and has no way to add one."""
    member: Any = str.__new__(AttentionBackendName, _NAME)
    member._name_, member._value_ = _NAME.upper(), _NAME
    AttentionBackendName._member_names_.append(member._name_)
    AttentionBackendName._member_map_[member._name_] = member
    AttentionBackendName._value2member_map_[_NAME] = member
    return member


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor:
    """The tensors are `[batch, tokens, heads, dimension]`.

    diffusers drops the arguments that this does not name, so it also names those that it refuses.
    """
    if return_lse or _parallel_config is not None:
        raise NotImplementedError(
            f'The attention back end "{_NAME}" returns no LSE, and does not run under diffusers\' '
            'context parallelism. Use "native" for that'
        )
    if attn_mask is not None and attn_mask.shape == key.shape[:2]:  # It marks each row's padding.
        attn_mask = attn_mask[:, None, None]
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    options = attn_mask, dropout_p, is_causal, scale, enable_gqa
    return scaled_dot_product_attention(query, key, value, *options).transpose(1, 2)
