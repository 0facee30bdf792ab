"""`scaled_linear` with `offsets`, against one float64 product for each group."""

import itertools

import pytest
import torch
from operands import E4M3, E5M2, integer_operands, packed, random_operands
from operator_rules import captured
from poison import poisoned_outputs

import torchkeel
from torchkeel.sparse import scaled_linear
from torchkeel.testing.sparse import Operands, Oracle

pytestmark = pytest.mark.usefixtures("return_gpu_memory")

BF16 = torch.bfloat16
# The tokens of each group, out_features and in_features.
SMALL = [
    ([5], 8, 32),
    ([0, 1, 0, 13, 70, 0], 72, 203),
    ([3, 0, 2, 1, 0, 0, 1, 12], 24, 160),
    ([1, 0, 2] * 30, 8, 64),
    ([2, 3], 16, 0),
]
LARGE = [
    ([0, 1, 0, 0, 1, 0], 264, 8192),  # A GPU splits this sum.
    ([40, 31, 0, 64, 65, 9], 2056, 640),
    ([128, 0, 257, 1000, 33, 31, 1, 700], 4104, 416),
    ([100, 0, 200], 6152, 1152),
    ([250, 449, 1], 4104, 416),
    (list(range(30, 70)), 4096, 384),
    (list(range(200, 330)), 768, 384),
]


def case(sizes, features, columns, device, make=integer_operands, **options):
    shape = (sum(sizes), len(sizes) * features, columns)
    ends = list(itertools.accumulate(sizes))
    operands = make(shape, device, bias_dtype=BF16, **options)
    return operands, torch.tensor(ends, dtype=torch.int32, device=device)


def each_group(operands, offsets):
    """Its rows of the output, and its own operands."""
    features = len(operands.weight) // len(offsets)
    for group, ends in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        tokens, rows = slice(*ends), slice(group * features, (group + 1) * features)
        inputs, weights = (x[tokens] for x in operands[:2]), (x[rows] for x in operands[2:])
        yield tokens, Operands(*inputs, *weights)


def exact(operands, offsets):
    return torch.cat([Oracle(part).exact for _, part in each_group(operands, offsets)])


def run(operands, offsets, dtype=BF16, **options):
    arguments = packed(operands)
    with poisoned_outputs(offsets.device):
        return scaled_linear(*arguments, dtype, offsets=offsets, **options)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dtype", "fast_accum"), [(BF16, False), (BF16, True), (torch.float32, False)], ids=str
)
def test_each_group_gets_its_own_weight_scales_and_bias(device, dtype, fast_accum):
    for shape in SMALL + (LARGE if device == "cuda" else []):
        operands, offsets = case(*shape, device)
        output = run(operands, offsets, dtype, fast_accum=fast_accum)
        assert torch.equal(output, exact(operands, offsets).to(dtype)), shape


def test_groups_are_as_accurate_as_plain_products(device):
    shape = LARGE[2] if device == "cuda" else SMALL[1]
    operands, offsets = case(*shape, device, random_operands, pairing=(E4M3, E5M2))
    output = run(operands, offsets)
    for tokens, part in each_group(operands, offsets):
        Oracle(part).check_against_bound(output[tokens], fast_accum=False)


def test_nan_stays_in_its_group(device):
    operands, offsets = case(*(LARGE[1] if device == "cuda" else SMALL[1]), device)
    expected = run(operands, offsets)
    tokens, spoiled = list(each_group(operands, offsets))[3]
    spoiled.input.view(torch.uint8).fill_(0x7F)
    spoiled.weight.view(torch.uint8).copy_((spoiled.weight.float() != 0) * 0x7F)
    spoiled.weight_scale.fill_(torch.nan)
    expected[tokens] = torch.nan
    torch.testing.assert_close(run(operands, offsets), expected, rtol=0, atol=0, equal_nan=True)


def test_offsets_may_be_strided_and_tokens_may_be_none(device):
    operands, offsets = case(*SMALL[1], device)
    assert torch.equal(run(operands, offsets.repeat_interleave(2)[::2]), run(operands, offsets))
    assert run(*case([0, 0], 8, 32, device)).shape == (0, 8)


@pytest.mark.parametrize(
    ("ends", "culprit"), [([-1, 4, 9], -1), ([5, 4, 9], 4), ([2, 4, 8], 8), ([2, 4, 10], 10)]
)
def test_wrong_offsets_are_a_fault(device, ends, culprit):
    operands, offsets = case([2, 2, 5], 8, 32, device)
    outputs = []

    def multiply():
        outputs.append(run(operands, offsets.new_tensor(ends)))
        torchkeel.check()

    with pytest.raises(ValueError, match=f"offsets must rise .* 9 rows .* got {culprit}"):
        multiply()
    assert all(output.isnan().all() for output in outputs)
    assert torch.equal(run(operands, offsets), exact(operands, offsets).to(BF16))


def test_offsets_that_do_not_fit_the_weight_are_refused():
    operands, offsets = case([2, 2, 5], 8, 32, "cpu")
    for wrong, message in [
        (offsets.long(), "offsets must have dtype int32"),
        (offsets[None], "offsets must have 1 dimension"),
        (offsets[:0], "multiple of 8 of the weight's 24 rows, got 0 groups"),
        (offsets[1:], "multiple of 8 of the weight's 24 rows, got 2 groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(operands, wrong)
    with pytest.raises(TypeError, match="offsets"):
        scaled_linear(*packed(operands), offsets=[2, 4, 9])


def test_scales_and_bias_get_each_groups_gradients(device):
    operands, offsets = case(*SMALL[2], device)
    operands = operands._replace(bias=operands.bias.float())
    leaves = [x.requires_grad_() for x in operands if x.dtype == torch.float32]
    output = scaled_linear(*packed(operands), offsets=offsets)
    gradient = torch.randint_like(output, 4)
    expected = torch.autograd.grad(exact(operands, offsets), leaves, gradient.double())
    torch.testing.assert_close(torch.autograd.grad(output, leaves, gradient), expected)


def test_the_operator_passes_opcheck(device):
    operands, offsets = case(*SMALL[2], device)
    arguments = (*packed(operands), False, BF16, offsets)
    checks = "test_autograd_registration", "test_faketensor"  # The others cannot compare FP8.
    torch.library.opcheck(torch.ops.torchkeel.scaled_linear.default, arguments, test_utils=checks)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_offsets():
    operands, offsets = case(*LARGE[1], "cuda")
    arguments = packed(operands)
    graph, output = captured(lambda: scaled_linear(*arguments, offsets=offsets))
    offsets[:-1] = offsets.new_tensor([0, 0, 150, 151, 200])
    graph.replay()
    assert torch.equal(output, exact(operands, offsets).to(BF16))
