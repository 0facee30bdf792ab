"""Runs `flex_attention` on seeded inputs and holds it to the float64 oracle."""

import dataclasses

import torch
from poison import poison_free_memory

from torchkeel.attention import create_block_mask, flex_attention
from torchkeel.testing.attention.oracle import Inputs, Oracle, Results
from torchkeel.testing.attention.workloads import score_form
from torchkeel.testing.tolerance import Mismatch

FORMS = ["block_mask", "mask_mod", "score_form"]


@dataclasses.dataclass(frozen=True)
class Shape:
    queries: int
    keys: int
    batch: int = 2
    heads: int = 2
    key_heads: int | None = None
    head_dim: int = 128
    value_dim: int | None = None


def default_dtype(device):
    """The dtype with the tightest tolerance on the CPU, and the usual one on the GPU."""
    return torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16


def random_inputs(shape, device, dtype=None, *, grad_lse=False, seed=0):
    """The same values on every device."""
    generator = torch.Generator().manual_seed(seed)
    dtype = dtype or default_dtype(device)
    rows = (shape.batch, shape.heads, shape.queries)
    columns = (shape.batch, shape.key_heads or shape.heads, shape.keys)
    value_dim = shape.value_dim or shape.head_dim

    def normal(*size, dtype=dtype):
        return torch.randn(size, generator=generator).to(dtype).to(device)

    return Inputs(
        query=normal(*rows, shape.head_dim),
        key=normal(*columns, shape.head_dim),
        value=normal(*columns, value_dim),
        grad_output=normal(*rows, value_dim),
        grad_lse=normal(*rows, dtype=torch.float32) if grad_lse else None,
    )


def indices(sizes, device="cpu"):
    """For each dimension of a tensor of these sizes, each element's index along it."""
    return torch.meshgrid(*[torch.arange(size, device=device) for size in sizes], indexing="ij")


def run(inputs, score_mod=None, *, poison=True, **options):
    """Forward and backward through `flex_attention`, which is given `options`."""
    query, key, value = leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    if poison:
        poison_free_memory(query.device)
    grouped = query.shape[1] != key.shape[1]
    output, lse = flex_attention(
        query, key, value, score_mod, enable_gqa=grouped, return_lse=True, **options
    )
    assert (output.dtype, lse.dtype) == (query.dtype, torch.float32)
    if poison:
        poison_free_memory(query.device)
    if inputs.grad_lse is None:
        gradients = torch.autograd.grad(output, leaves, inputs.grad_output)
    else:
        gradients = torch.autograd.grad((output, lse), leaves, inputs[3:])
    return Results(output.detach(), lse.detach(), *gradients)


def mask_options(form, mask_mod, inputs, block_size=128):
    """The arguments that hand `mask_mod` to `flex_attention` in one of FORMS."""
    if form == "score_form":
        return {"score_mod": score_form(mask_mod)}
    if form == "mask_mod":
        return {"mask_mod": mask_mod}
    sizes = (*inputs.query.shape[:3], inputs.key.shape[2])
    device = inputs.query.device
    return {"block_mask": create_block_mask(mask_mod, *sizes, device, BLOCK_SIZE=block_size)}


def assert_matches(oracle, results, note=""):
    """A failure gives the shapes, since most tests loop over them."""
    try:
        oracle.check(results)
    except Mismatch as mismatch:
        shapes = f"query {list(results.grad_query.shape)}, value {list(results.grad_value.shape)}"
        raise AssertionError(f"{shapes} {note}: {mismatch}") from None


def assert_accurate(inputs, score_mod=None, *, mask_mod=None, scale=None):
    """Checks the output, the LSE and the three gradients, and returns them."""
    results = run(inputs, score_mod, mask_mod=mask_mod, scale=scale)
    assert_matches(Oracle(inputs, score_mod, mask_mod, scale), results)
    return results


def document_ids(batch, length, device, seed=0):
    """Packed documents of about 100 tokens, different in each sequence."""
    starts = torch.rand(batch, length, generator=torch.Generator().manual_seed(seed)) < 0.01
    return starts.cumsum(-1).to(device)


def dense_bias(bias):
    return lambda score, b, h, q, k: score + bias[b, h, q, k]
