"""What holds for every operator of the library, for the four sparse functions."""

import math

import pytest
import torch
from operands import E4M3, E5M2, FLOAT8, LAYOUTS, Packed, same_bytes, small_case
from operator_rules import (
    assert_refuses_tangents,
    assert_refuses_transforms,
    assert_same_on_any_threads_and_after_fork,
    captured,
    compiled_once,
    in_many_threads,
    on_a_busy_side_stream,
    replays,
    without_waiting,
)
from torch.utils.checkpoint import checkpoint

from torchkeel.sparse import compress, decompress, quantize_rows, scaled_linear

operators = torch.ops.torchkeel


def all_four(x, weight, weight_scale, bias):
    values, meta = compress(weight, check=False)
    output = scaled_linear(*quantize_rows(x), values, meta, weight_scale, bias)
    return output, decompress(values, meta, weight.size(1))


def arguments_of_all_four(device, seed=0, tokens=5):
    operands, weight, _ = small_case(device, tokens, seed=seed)
    return operands.input.bfloat16(), weight, operands.weight_scale, operands.bias


def assert_same(results, wanted):
    for result, other in zip(results, wanted, strict=True):
        assert same_bytes(result, other)


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (1,) * 9 + (2,), (0,), (2, 0)])
@pytest.mark.parametrize("trailing", [(), (1,)])
def test_takes_any_leading_dimensions_and_both_shapes_of_scale(device, leading, trailing):
    operands, _, wanted = small_case(device, tokens=math.prod(leading))
    batched = operands._replace(
        input=operands.input.view(*leading, 160),
        input_scale=operands.input_scale.view(leading + trailing),
        weight_scale=operands.weight_scale.view(72, *trailing),
    )
    assert torch.equal(scaled_linear(*batched), wanted.view(*leading, 72))


def test_out_dtype_defaults_to_that_of_the_bias_or_else_bfloat16(device):
    (*operands, bias), _, wanted = small_case(device)
    assert same_bytes(scaled_linear(*operands), (wanted - bias).bfloat16())
    assert same_bytes(scaled_linear(*operands, bias.half()), wanted.half())
    assert same_bytes(scaled_linear(*operands, bias.half(), torch.float32), wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [5, 13])
def test_takes_any_strides_and_storage_offset(device, layout, tokens):
    operands = [LAYOUTS[layout](tensor) for tensor in small_case(device, tokens)[0]]
    output = scaled_linear(*operands)
    assert output.is_contiguous()
    assert torch.equal(output, scaled_linear(*[tensor.contiguous().clone() for tensor in operands]))


@pytest.mark.parametrize("shape", [(0, 72, 160), (5, 0, 160), (5, 72, 0), (13, 72, 0), (0, 0, 0)])
def test_empty_tensors_give_the_bias(device, shape):
    operands, _, _ = small_case(device, *shape)
    assert torch.equal(scaled_linear(*operands), operands.bias.expand(shape[:2]))


@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("tokens", [4, 16])
def test_nan_and_infinity_reach_only_the_outputs_that_they_are_part_of(device, dtype, tokens):
    huge = math.inf if dtype == E5M2 else 448
    input = torch.ones(tokens, 160)
    input[1, 132], input[2, 132], input[3, 134] = math.nan, -huge, math.nan  # 134 is pruned.
    weight = torch.tensor([1.0, 1, 0, 0]).repeat(4, 40)
    weight[1, 157], weight[2, 0], weight[3, 64] = math.nan, huge, -math.nan
    wanted = (input[:, None] * weight).where(weight != 0, 0).sum(-1)

    ones = torch.ones(tokens, device=device)
    packed = compress(weight.to(dtype).to(device))
    output = scaled_linear(input.to(dtype).to(device), ones, *packed, ones[:4], None, torch.float32)
    torch.testing.assert_close(output.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


def test_meta_tensors_give_shapes():
    output, weight = all_four(*[tensor.to("meta") for tensor in arguments_of_all_four("cpu")])
    assert (output.shape, weight.shape, weight.dtype) == ((5, 72), (72, 160), E4M3)
    assert compress(weight)[1].shape == (128, 32)


def test_inference_mode_and_autocast_change_nothing(device):
    wanted = all_four(*arguments_of_all_four(device))
    with torch.inference_mode():
        arguments = arguments_of_all_four(device)
        assert_same(all_four(*arguments), wanted)
    with torch.autocast(device, torch.float16):
        assert_same(all_four(*arguments), wanted)


def test_compiles_whole_and_once_for_any_number_of_tokens(device):
    compiled = compiled_once(all_four)
    for tokens in 6, 14:
        x, *rest = arguments_of_all_four(device, tokens=tokens)
        x = x.view(2, -1, 160).clone()
        assert_same(compiled(x, *rest), all_four(x, *rest))


def test_compiled_compress_still_checks(device):
    compiled = torch.compile(compress, fullgraph=True, backend="aot_eager")
    weight = small_case(device)[1]
    assert_same(compiled(weight), compress(weight))
    weight.view(torch.uint8)[3, 8:12] = 1
    with pytest.raises(ValueError, match="at row 3, column 8"):
        compiled(weight)


def operator_calls(device):
    operands, weight, _ = small_case(device)
    return {
        "quantize_rows": (operands.input.bfloat16().requires_grad_(), E4M3),
        "compress": (weight, True),
        "decompress": (operands.values, operands.meta, weight.size(1)),
        "scaled_linear": (*with_grad(operands), False, torch.float32),
        "_apply_pattern": (weight.float().requires_grad_(), operands.meta),
        "_route": (torch.arange(10, device=device).view(5, 2) % 3, 4),
    }


def with_grad(operands):
    return Packed(*[x.clone().requires_grad_(x.dtype == torch.float32) for x in operands])


@pytest.mark.parametrize(
    "name", ["quantize_rows", "compress", "decompress", "scaled_linear", "_apply_pattern", "_route"]
)
def test_passes_opcheck(device, name):
    operator, arguments = getattr(operators, name).default, operator_calls(device)[name]
    checks = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"
    torch.library.opcheck(operator, arguments, test_utils=checks, rtol=0, atol=0)

    # opcheck's test_schema cannot compare FP8, so mutation and aliasing are checked here.
    inputs = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    before = [tensor.clone() for tensor in inputs]
    results = operator(*arguments)
    assert_same(inputs, before)
    tensors = [*inputs, *(results if isinstance(results, tuple) else [results])]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


@pytest.mark.parametrize(
    "run",
    [
        scaled_linear,
        lambda *operands: checkpoint(scaled_linear, *operands, use_reentrant=False),
        lambda *operands: checkpoint(scaled_linear, *operands, use_reentrant=True),
    ],
    ids=["eager", "checkpoint", "reentrant checkpoint"],
)
def test_the_scales_and_the_bias_get_gradients(device, run):
    operands, weight, grad_output = small_case(device)
    ours, plain = with_grad(operands), with_grad(operands)
    run(*ours).backward(grad_output)
    sums = plain.input.float() @ weight.float().T
    (sums * plain.weight_scale * plain.input_scale[:, None] + plain.bias).backward(grad_output)
    for name in ("input_scale", "weight_scale", "bias"):
        torch.testing.assert_close(getattr(ours, name).grad, getattr(plain, name).grad)


def test_a_bias_alone_gets_its_gradient_in_its_own_dtype(device):
    *operands, bias = small_case(device)[0]
    bias = bias.half().requires_grad_()
    scaled_linear(*operands, bias, torch.float32).sum().backward()
    assert same_bytes(bias.grad, torch.full_like(bias, 5))


def test_fp8_tensors_have_no_gradient(device):
    operands = small_case(device)[0]
    x = operands.input.bfloat16().requires_grad_()
    for quantize in (quantize_rows, operators.quantize_rows):
        assert not any(result.requires_grad for result in quantize(x, E4M3))
    with pytest.raises(NotImplementedError, match="input and values must not require grad"):
        scaled_linear(x.to(E4M3), *operands[1:])


def test_tangents_and_transforms_are_refused_instead_of_dropped(device):
    *operands, bias = small_case(device)[0]
    assert_refuses_transforms("quantize_rows", quantize_rows, bias)
    assert_refuses_tangents("scaled_linear", lambda dual: scaled_linear(*operands, dual), bias)


def test_many_threads_may_call_at_once(device):
    calls = [arguments_of_all_four(device, seed, tokens=9 + seed) for seed in range(8)]
    for arguments, results in in_many_threads(lambda each: all_four(*each), calls * 4):
        assert_same(results, all_four(*arguments))


ON_THREADS_AND_AFTER_FORK = """
import torch
from torchkeel.sparse import compress, decompress, quantize_rows, scaled_linear

def run():
    weight, scale = quantize_rows(x)
    packed = compress(weight, check=False)
    outputs = [scaled_linear(weight[:n], scale[:n], *packed, scale) for n in (1, 600)]
    return [y.view(torch.uint8).numpy().tobytes() for y in (*outputs, decompress(*packed))]

x = torch.randn(600, 200)
"""


def test_cpu_gives_the_same_bytes_on_any_number_of_threads_and_after_fork():
    assert_same_on_any_threads_and_after_fork(ON_THREADS_AND_AFTER_FORK)


@pytest.mark.gpu
def test_work_is_queued_on_the_current_stream():
    arguments, stale = arguments_of_all_four("cuda"), arguments_of_all_four("cuda", seed=1)
    results = on_a_busy_side_stream(lambda each: all_four(*each), stale, arguments)
    assert_same(results, all_four(*arguments))


@pytest.mark.gpu
def test_cuda_graph_replays_with_new_inputs():
    first, *others = (arguments_of_all_four("cuda", seed) for seed in range(3))
    for later, results in replays(lambda each: all_four(*each), first, others):
        assert_same(results, all_four(*later))


@pytest.mark.gpu
def test_the_check_of_compress_is_refused_without_spoiling_a_capture():
    weight = small_case("cuda")[1]

    def pack():
        with pytest.raises(ValueError, match="check must be False while a CUDA graph"):
            compress(weight)
        return compress(weight, check=False)

    graph, packed = captured(pack)
    graph.replay()
    assert_same(packed, compress(weight))


@pytest.mark.gpu
def test_only_the_check_of_compress_waits_for_the_gpu():
    arguments = arguments_of_all_four("cuda")
    misaligned = [LAYOUTS["misaligned"](tensor) for tensor in small_case("cuda")[0]]

    def run():
        all_four(*arguments)
        scaled_linear(*misaligned)

    run()
    with without_waiting() as delay_is_over:
        run()
    compress(arguments[1])
    assert delay_is_over.query()
