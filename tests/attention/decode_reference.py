"""Runs `decode` on a seeded cache, and holds it to the float64 oracle on each sequence alone."""

import math

import torch
from poison import poison_free_memory
from reference import Shape, random_inputs

from torchkeel.attention import decode
from torchkeel.testing.attention.oracle import Inputs, Oracle, Results

LENGTHS = [300, 1, 65, 0]


class Case:
    """A contiguous cache that holds NaN past each length."""

    def __init__(self, device, lengths=LENGTHS, queries=1, heads=(6, 2), dims=(64, 64), dtype=None):
        shape = Shape(queries, max(lengths) + 20, len(lengths), *heads, *dims)
        self.query, self.key, self.value, *_ = random_inputs(shape, device, dtype)
        for sequence, length in enumerate(lengths):
            self.key[sequence, :, length:] = self.value[sequence, :, length:] = math.nan
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)

    @property
    def arguments(self):
        return self.query, self.key, self.value, self.lengths

    def run(self, score_mod=None, **options):
        poison_free_memory(self.query.device)
        return decode(*self.arguments, score_mod, return_lse=True, **options)

    def paged(self, page_size):
        """Pools in a random order, and their table."""
        pools = []
        for cache in (self.key, self.value):
            padded = torch.nn.functional.pad(cache, (0, 0, 0, -cache.size(2) % page_size))
            pools.append(padded.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1))
        order = torch.randperm(len(pools[0]), generator=torch.Generator().manual_seed(0))
        table = order.argsort().view(len(self.lengths), -1).to(self.query.device)
        return pools[0][order], pools[1][order], table

    def check(self, results, score_mod=None, mask_mod=None, is_causal=True):
        output, lse = results
        for sequence, length in enumerate(self.lengths.tolist()):
            sees_every_key = not is_causal and length > 0
            padding = 0 if sees_every_key else max(self.query.size(2) - length, 0)
            assert not output[sequence, :, :padding].any()
            assert lse[sequence, :, :padding].isneginf().all()
            if length == 0:
                continue
            rows = slice(sequence, sequence + 1), slice(None), slice(padding, None)
            keys = *rows[:2], slice(length)
            first = max(length - self.query.size(2), 0)

            def score(s, b, h, q, k, sequence=sequence, first=first):
                return score_mod(s, b + sequence, h, q + first, k) if score_mod else s

            def mask(b, h, q, k, sequence=sequence, first=first):
                kept = (k <= q + first) | (not is_causal)
                return kept & mask_mod(b + sequence, h, q + first, k) if mask_mod else kept

            tensors = self.query[rows], self.key[keys], self.value[keys]
            oracle = Oracle(Inputs(*tensors, torch.zeros_like(output[rows]), None), score, mask)
            oracle.check(Results(output[rows], lse[rows], None, None, None))
