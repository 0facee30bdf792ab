"""Packs a padded batch for `varlen_attn`, and holds the results to the oracle on that batch."""

import itertools
import math

import torch
from poison import poison_free_memory
from reference import Shape, assert_matches, random_inputs

from torchkeel.attention import AuxRequest, varlen_attn
from torchkeel.testing.attention.oracle import Inputs, Oracle, Results

NO_WINDOW, CAUSAL = (-1, -1), (-1, 0)
WITH_LSE = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}


def cumulative(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


class Rows:
    """Where the queries, or the keys, of a padded batch lie once they are packed."""

    def __init__(self, lengths, slots, spare, device):
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.starts = cumulative(slots, device)
        self.tokens = sum(slots) + spare
        positions = torch.arange(max([*lengths, 1]), device=device)
        self.is_token = positions < self.lengths[:, None]
        self.rows = (self.starts[:-1, None] + positions)[self.is_token]

    def pack(self, padded, filler=math.nan):
        """From `[batch, heads, length, ...]` to `[tokens, heads, ...]`."""
        tokens = padded.transpose(1, 2)[self.is_token]
        packed = tokens.new_full((self.tokens, *tokens.shape[1:]), filler)
        return packed.index_put((self.rows,), tokens)

    def unpack(self, packed, filler=0.0):
        """The other way. The rows that belong to no sequence must hold `filler`."""
        assert (packed.index_fill(0, self.rows, filler) == filler).all()
        padded = packed.new_full((*self.is_token.shape, *packed.shape[1:]), filler)
        return padded.index_put((self.is_token,), packed[self.rows]).transpose(1, 2)


class Packed:
    """Seeded sequences. Unused key slots and the `spare` rows after the last boundary hold NaN."""

    def __init__(
        self,
        device,
        queries,
        keys=None,
        *,
        slots=None,
        spare=0,
        dtype=None,
        dims=(64, 64),
        heads=(4, 2),
    ):
        keys = queries if keys is None else keys
        self.queries = Rows(queries, queries, spare, device)
        self.keys = Rows(keys, slots or keys, spare, device)
        self.seqused_k = None if slots is None else self.keys.lengths
        shape = Shape(max([*queries, 1]), max([*keys, 1]), len(queries), *heads, *dims)
        self.inputs = random_inputs(shape, device, dtype, grad_lse=True)

    @property
    def boundaries(self):
        return self.queries.starts, self.keys.starts

    def tensors(self, filler=math.nan):
        """The inputs as `varlen_attn` and its backward pass take them."""
        sides = self.queries, self.keys, self.keys, self.queries, self.queries
        *tensors, grad_lse = map(Rows.pack, sides, self.inputs, [filler] * 5)
        return Inputs(*tensors, grad_lse.T.contiguous())

    def differentiate(self, tensors, parameters=(), attend=varlen_attn, **options):
        """The results as `varlen_attn` gives them, and then the gradients of `parameters`."""
        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
        options = {"seqused_k": self.seqused_k, **WITH_LSE, **options}
        output, lse = attend(*leaves, *self.boundaries, **options)
        assert output.is_contiguous()
        gradients = torch.autograd.grad((output, lse), (*leaves, *parameters), tensors[3:])
        return output.detach(), lse.detach(), *gradients

    def unpack(self, output, lse, *gradients):
        sides = self.queries, self.keys, self.keys
        padded = self.queries.unpack(output), self.queries.unpack(lse.T, -math.inf)
        return Results(*padded, *map(Rows.unpack, sides, gradients))

    def run(self, **options):
        tensors = self.tensors()
        poison_free_memory(tensors.query.device)
        return self.unpack(*self.differentiate(tensors, **options))

    def mask(self, mask_mod=None, window_size=NO_WINDOW):
        """The pairs of the padded batch that count."""
        left, right = window_size

        def keeps(b, h, q, k):
            queries, keys = self.queries.lengths[b], self.keys.lengths[b]
            ahead = k - q - (keys - queries)
            in_window = ((-left <= ahead) | (left < 0)) & ((ahead <= right) | (right < 0))
            kept = (q < queries) & (k < keys) & in_window
            return kept if mask_mod is None else kept & mask_mod(b, h, q, k)

        return keeps

    def check(self, results, score_mod=None, mask_mod=None, window_size=NO_WINDOW):
        oracle = Oracle(self.inputs, score_mod, self.mask(mask_mod, window_size))
        if results.grad_query is None:
            oracle.check(results)
        else:
            assert_matches(oracle, results, f"window {window_size}")

    def assert_accurate(self, **options):
        self.check(self.run(**options), **options)


class Paged:
    """The keys and values of `packed` in shuffled pages. Whatever no length reaches is wrong."""

    def __init__(self, packed, page_size, filler=math.nan):
        self.packed = packed
        self.query = packed.queries.pack(packed.inputs.query, filler)
        is_token = packed.keys.is_token
        columns = -(-is_token.size(1) // page_size) + 1
        order = torch.randperm(len(is_token) * columns, generator=torch.Generator().manual_seed(0))

        def pool(padded):
            tokens = padded.transpose(1, 2).masked_fill(~is_token[..., None, None], filler)
            padding = 0, 0, 0, 0, 0, columns * page_size - tokens.size(1)
            tokens = torch.nn.functional.pad(tokens, padding, value=filler)
            return tokens.reshape(-1, page_size, *tokens.shape[2:])[order]

        self.key, self.value = pool(packed.inputs.key), pool(packed.inputs.value)
        self.table = order.argsort().view(-1, columns).to(is_token.device, torch.int32)
        first_keys = torch.arange(columns, device=is_token.device) * page_size
        self.table[first_keys >= packed.keys.lengths[:, None]] = 2**30

    def attend(self, attend=varlen_attn, **options):
        """The output and the LSE as `varlen_attn` gives them."""
        pages = {"block_table": self.table, "seqused_k": self.packed.keys.lengths}
        tensors = self.query, self.key, self.value, self.packed.queries.starts
        return attend(*tensors, **pages | WITH_LSE | options)

    def run(self, **options):
        poison_free_memory(self.query.device)
        return self.packed.unpack(*self.attend(**options))

    def assert_accurate(self, **options):
        self.packed.check(self.run(**options), **options)
