"""Turns calibration batches into calls of a model, without their padding.

A layer cannot tell which of its rows are padding: it may be given them flattened, routed to an
expert, or from another stream of tokens. So a padded batch is cut into sequences that have none.
"""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Arguments = tuple[list[Any], dict[str, Any]]

# An argument holds the tokens of the first of these streams that its name starts with.
_STREAMS = ("decoder_", "encoder_", "")
_IGNORED_LABEL = -100  # What transformers pads labels with.
_MASKED_SCORE = -1e3  # Additive masks use anything from -1e4 to -inf.


def calls_of(model: nn.Module, batch: Any, operator: str) -> Iterator[Arguments]:
    """The arguments and keyword arguments of one call, or of one for each padded sequence."""
    if isinstance(batch, Mapping):
        # A key-value cache would grow each time that a block is replayed.
        keywords = {key: False if key == "use_cache" else value for key, value in batch.items()}
        yield from (([], sequence) for sequence in _unpadded(model, keywords, operator))
    else:
        values = batch if isinstance(batch, tuple | list) else [batch]
        names = itertools.chain(
            inspect.signature(model.forward).parameters, map(str, itertools.count())
        )
        arguments = dict(zip(names, values, strict=False))
        yield from (
            (list(sequence.values()), {}) for sequence in _unpadded(model, arguments, operator)
        )


def _unpadded(model: nn.Module, batch: dict[str, Any], operator: str) -> Iterator[dict[str, Any]]:
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    streams = {
        name: "decoder_" if is_seq2seq and name == "labels" else _stream_of(name)
        for name, value in batch.items()
        if isinstance(value, Tensor) and value.ndim > 0
    }
    masks = _token_masks(batch, streams)
    if all(mask.all() for mask in masks.values()):
        yield batch
        return
    size = max(map(len, masks.values()))
    for name in streams:
        if size > 1 and len(batch[name]) not in (1, size):
            raise ValueError(
                f"{operator}: to leave out padding, {name} must have an entry for each of the "
                f"batch's {size} sequences, got shape {list(batch[name].shape)}. "
                "Use batches of one sequence"
            )
    for index in range(size):
        is_token = {stream: _entry(mask, index, size)[0] for stream, mask in masks.items()}
        if all(mask.any() for mask in is_token.values()):
            yield batch | {
                name: _tokens_of(name, _entry(batch[name], index, size), is_token.get(stream))
                for name, stream in streams.items()
            }


def _token_masks(batch: dict[str, Any], streams: dict[str, str]) -> dict[str, Tensor]:
    """For each stream whose padding is marked, `[batch, length]`: false for the padding."""
    masks = {}
    if streams.get("labels") == "decoder_" and batch["labels"].ndim == 2:
        # Only a run at the end is padding. An ignored label before it is a prompt's.
        masks["decoder_"] = (batch["labels"] != _IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0
    for name, stream in streams.items():
        if name != f"{stream}attention_mask" or batch[name].ndim not in (2, 4):
            continue
        mask = _seen_keys(batch[name])
        inputs = (batch[other] for other in streams if other != name and streams[other] == stream)
        # Whisper's mask describes no argument's tokens, and Whisper attends to its padding.
        if any(_has_tokens(input, mask.size(1)) for input in inputs):
            masks[stream] = mask
    return masks


def _seen_keys(mask: Tensor) -> Tensor:
    """Of a mask of `[batch, keys]` or `[batch, heads, queries, keys]`."""
    is_additive = mask.is_floating_point() and (mask.ndim == 4 or bool((mask < 0).any()))
    seen = mask > _MASKED_SCORE if is_additive else mask != 0
    return seen.flatten(1, 2).any(1) if mask.ndim == 4 else seen


def _tokens_of(name: str, tensor: Tensor, is_token: Tensor | None) -> Tensor:
    if is_token is None:
        return tensor
    kept = torch.nonzero(is_token).flatten().to(tensor.device)
    if name.endswith("attention_mask") and tensor.ndim == 4:
        return (tensor[:, :, kept] if tensor.size(2) == len(is_token) else tensor)[..., kept]
    return tensor[:, kept] if _has_tokens(tensor, len(is_token)) else tensor


def _has_tokens(tensor: Tensor, length: int) -> bool:
    return tensor.ndim in (2, 3) and tensor.size(1) == length


def _entry(tensor: Tensor, index: int, size: int) -> Tensor:
    """One sequence's part of a batch of `size`. A single entry serves them all."""
    return tensor[index : index + 1] if len(tensor) == size else tensor


def _stream_of(name: str) -> str:
    return next(filter(name.startswith, _STREAMS))
