"""One attention call with a block mask and captured tensors, shared so that a GPU compiles once."""

import torch
from reference import Shape, assert_matches, random_inputs

from torchkeel.attention import create_block_mask, flex_attention
from torchkeel.testing.attention.oracle import Oracle, Results


class Example:
    """Causal attention within documents, with a distance penalty for each head."""

    def __init__(self, device, length=150, seed=0):
        self.inputs = random_inputs(Shape(length, length, head_dim=64), device, seed=seed)
        self.slopes = slopes = torch.tensor([0.05, 0.01], device=device) * (seed + 1)
        self.documents = documents = torch.arange(length, device=device) // (70 - seed)
        self.score_mod = lambda score, b, h, q, k: score - slopes[h] * (q - k)
        self.mask_mod = lambda b, h, q, k: (documents[q] == documents[k]) & (k <= q)
        self.block_mask = create_block_mask(self.mask_mod, None, None, length, length, device)

    def attend(self, query, key, value, **options):
        return flex_attention(query, key, value, self.score_mod, self.block_mask, **options)

    def run(self, attend=None, inputs=None):
        """Forward and backward through `attend(query, key, value)`."""
        inputs = inputs or self.inputs
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
        output = (attend or self.attend)(*leaves)
        gradients = torch.autograd.grad(output, leaves, inputs.grad_output)
        return Results(output.detach(), None, *gradients)

    def check(self, results, inputs=None):
        assert_matches(Oracle(inputs or self.inputs, self.score_mod, self.mask_mod), results)
