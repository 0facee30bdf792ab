"""Small runs of every kernel path, to be watched by compute-sanitizer:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \\
        python -m pytest -m "sanitizer and gpu" tests/attention

Without the caching allocator each tensor is an allocation of its own, so a step outside it shows.
Inputs and references are made on the CPU, which keeps PyTorch's kernels out of the slow run.
"""

import pytest
import torch
from nests import moved
from reference import (
    Shape,
    assert_matches,
    dense_bias,
    document_ids,
    mask_options,
    random_inputs,
    run,
)

from torchkeel.testing.attention import workloads
from torchkeel.testing.attention.oracle import Inputs, Oracle
from torchkeel.testing.attention.workloads import causal_documents

pytestmark = pytest.mark.sanitizer

RAGGED = [Shape(1, 1), Shape(130, 270, batch=1), Shape(270, 70, batch=1, heads=3, key_heads=1)]


def check(device, shape, options, reference, dtype=torch.bfloat16, grad_lse=False):
    """`options(inputs)` gives the arguments of flex_attention, and `reference` the oracle's."""
    inputs = random_inputs(shape, "cpu", dtype, grad_lse=grad_lse)
    on_device = moved(inputs, device)
    results = run(on_device, poison=False, **options(on_device))
    assert_matches(Oracle(inputs, **reference), moved(results, "cpu"))


def check_without_captures(device, shape, dtype=torch.bfloat16, grad_lse=False, **modification):
    check(device, shape, lambda _: modification, modification, dtype, grad_lse)


def test_plain_attention_is_accurate(device):
    for shape in RAGGED:
        check_without_captures(device, shape)


def test_narrow_heads_in_float16_with_the_gradient_of_the_lse_are_accurate(device):
    for head_dim, value_dim in (64, 64), (40, 24):
        shape = Shape(140, 200, batch=1, head_dim=head_dim, value_dim=value_dim)
        modification = {"score_mod": workloads.alibi, "mask_mod": workloads.causal}
        check_without_captures(device, shape, torch.float16, grad_lse=True, **modification)


def test_wide_heads_are_accurate(device):
    shape = Shape(140, 200, batch=1, head_dim=256, value_dim=136)
    check_without_captures(device, shape, score_mod=workloads.alibi, mask_mod=workloads.causal)


def test_float32_with_aligned_and_unaligned_rows_is_accurate(device):
    modification = {"score_mod": workloads.alibi, "mask_mod": workloads.causal}
    for head_dim, value_dim in (20, 7), (128, 128), (131, 192):
        shape = Shape(140, 70, batch=1, key_heads=1, head_dim=head_dim, value_dim=value_dim)
        check_without_captures(device, shape, torch.float32, grad_lse=True, **modification)


@pytest.mark.parametrize("score_mod", [workloads.sine, workloads.decay])
def test_costly_function_of_the_distance_is_accurate(device, score_mod):
    for shape in RAGGED:
        check_without_captures(device, shape, score_mod=score_mod)


@pytest.mark.parametrize("mask_mod", [workloads.strided, workloads.dilated])
def test_periodic_and_irregular_masks_are_accurate(device, mask_mod):
    for shape in RAGGED:
        check_without_captures(device, shape, mask_mod=mask_mod)


def test_each_block_may_take_several_work_items_some_of_them_empty(device):
    shape = Shape(9, 140, batch=3, heads=100)
    check_without_captures(device, shape, mask_mod=workloads.even_heads_causal)


@pytest.mark.parametrize(
    ("form", "block_size"), [("block_mask", 128), ("block_mask", 48), ("score_form", None)]
)
def test_documents_are_accurate(device, form, block_size):
    ids = document_ids(2, 300, "cpu")
    mask_mod = causal_documents(ids.to(device))
    check(
        device,
        Shape(300, 300, heads=1),
        lambda inputs: mask_options(form, mask_mod, inputs, block_size),
        {"mask_mod": causal_documents(ids)},
    )


def test_bias_smaller_than_the_lengths_is_not_read_past_its_end(device):
    bias = torch.randn(1, 1, 50, 30, generator=torch.Generator().manual_seed(0))
    on_device = dense_bias(bias.to(device))

    def score_mod(score, b, h, q, k):
        return torch.where((q < 50) & (k < 30), on_device(score, 0, 0, q, k), score)

    def clamped(score, b, h, q, k):
        return score + bias[0, 0, q.clamp(max=49), k.clamp(max=29)] * (q < 50) * (k < 30)

    check(device, Shape(130, 140), lambda _: {"score_mod": score_mod}, {"score_mod": clamped})


def test_misaligned_inputs_are_accurate(device):
    wide = random_inputs(Shape(70, 130, head_dim=131), "cpu", torch.bfloat16)[:4]
    inputs = Inputs(*(x[..., 3:] for x in wide))
    results = run(Inputs(*(x.to(device)[..., 3:] for x in wide)), poison=False)
    assert_matches(Oracle(inputs), moved(results, "cpu"))
