"""Sequences of tokens, from a file or from the model itself. Each set is [sequences, length]."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchkeel.cli import common
from torchkeel.cli.common import CommandError

_WRITTEN_AT_ONCE = 2**15  # Tokens, whose keys and values are cached together.


def read(path: Path, encoding: str | None, tokenizer: Any, length: int, least: int) -> Tensor:
    corpus = common.read_text(path, encoding)
    for note in corpus.notes:
        common.make_console(stderr=True).print(note)
    text = b"\n\n".join(corpus.texts).decode()
    tokens = tokenizer(text, verbose=False).input_ids
    # A model whose texts all begin with a special token does badly without it.
    start = tokens[:1] if tokens[:1] == [tokenizer.bos_token_id] else []
    body, width = torch.tensor(tokens[len(start) :], dtype=torch.int64), length - len(start)
    if len(body) < least * width:
        raise CommandError(
            f"{path} must have at least {least * width} tokens, got {len(body)}. "
            "Give more text, or a smaller --length"
        )
    rows = body.unfold(0, width, width)
    return torch.cat([rows.new_tensor(start).expand(len(rows), -1), rows], dim=1)


def write(model: Any, tokenizer: Any, count: int, length: int) -> Iterator[Tensor]:
    """Samples texts from their beginning, some at a time."""
    starts = (
        tokenizer.bos_token_id,
        model.config.get_text_config().bos_token_id,
        tokenizer.eos_token_id,
    )
    if (start := next((token for token in starts if token is not None), None)) is None:
        raise CommandError("the model has no token that begins a text. Pass --text and --written 0")
    at_once = math.ceil(_WRITTEN_AT_ONCE / length)
    for done in range(0, count, at_once):
        prompts = torch.full((min(at_once, count - done), 1), start, device=model.device)
        yield model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            pad_token_id=start,
            min_new_tokens=length - 1,
            max_new_tokens=length - 1,
            # A model's own settings favour likely tokens, and would give narrow text.
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            logits_processor=[_sample],
        ).cpu()


def _sample(_: Tensor, scores: Tensor) -> Tensor:
    """Marks one token of each row. It takes one random number, and `multinomial` one a token."""
    bounds = scores.softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(bounds, (1 - torch.rand_like(bounds[:, :1])) * bounds[:, -1:])
    return torch.zeros_like(scores).scatter_(1, drawn, 1)


def spread(sequences: Tensor, count: int) -> Tensor:
    """At most `count` of them, evenly spaced."""
    count = min(count, len(sequences))
    return sequences[[index * len(sequences) // count for index in range(count)]]


@torch.no_grad()
def perplexity(model: Any, sequences: Tensor) -> float:
    rows = sequences.to(model.device)[:, None]
    mean = math.fsum(float(model(row, labels=row, use_cache=False).loss) for row in rows) / len(
        rows
    )
    return torch.tensor(mean, dtype=torch.float64).exp().item()
