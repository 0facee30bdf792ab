"""What holds for every operator of the library. torch.compile has a file of its own."""

import functools
import itertools
import math

import pytest
import torch
from example import Example
from layouts import every_other_element, heads_interleaved, misaligned, odd_row_stride, transposed
from nests import fill
from operator_rules import (
    assert_same_after_fork,
    captured_after_warm_up,
    in_many_threads,
    on_a_busy_side_stream,
    torch_must_not_synchronise,
    without_waiting,
)
from poison import poison_free_memory
from reference import Shape, random_inputs
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from torchkeel.attention import _tracer, create_block_mask, flex_attention
from torchkeel.testing.attention.oracle import Inputs, Results

operators = torch.ops.torchkeel


@pytest.fixture
def example(device):
    return Example(device)


def test_eager_call_is_accurate(example):
    example.check(example.run())


def test_inference_mode_gives_the_same_output(example, device):
    wanted = example.attend(*example.inputs[:3])
    with torch.inference_mode():
        inferring = Example(device)
        assert torch.equal(inferring.attend(*inferring.inputs[:3]), wanted)


def test_masks_and_captures_made_in_inference_mode_serve_training(example, device):
    with torch.inference_mode():
        cached = Example(device)
    example.check(example.run(cached.attend))


def test_autocast_runs_in_its_dtype_and_returns_gradients_in_that_of_the_inputs(example, device):
    low = Inputs(*[tensor.bfloat16() for tensor in example.inputs[:4]])
    mixed = low._replace(query=low.query.float(), key=low.key.float())
    results = example.run(torch.autocast(device, torch.bfloat16)(example.attend), mixed)
    assert (results.output.dtype, results.grad_query.dtype) == (torch.bfloat16, torch.float32)
    example.check(results, low)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_is_accurate(example, reentrant):
    leaves = [tensor.clone().requires_grad_() for tensor in example.inputs[:3]]
    output = checkpoint(example.attend, *leaves, use_reentrant=reentrant)
    output.backward(example.inputs.grad_output)
    example.check(Results(output, None, *[leaf.grad for leaf in leaves]))


def test_selective_checkpointing_can_keep_the_result_of_attention(example):
    kept = []

    def policy(context, operator, *args, **kwargs):
        if operator is not operators.flex_attention.default:
            return CheckpointPolicy.PREFER_RECOMPUTE
        kept.append(operator)
        return CheckpointPolicy.MUST_SAVE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    attend = functools.partial(checkpoint, example.attend, use_reentrant=False, context_fn=contexts)
    example.check(example.run(attend))
    assert kept


def operator_inputs(example, query, key, value):
    mods = _tracer.Mods(example.score_mod, example.mask_mod)
    traced = _tracer.trace(mods, query.device)
    return *traced, query, key, value, 0.125, example.block_mask.states, 128, 128


def test_passes_opcheck(device):
    # One tile of keys, so that the order of the GPU's additions cannot vary between its runs.
    example = Example(device, length=40)
    query, key, value, grad_output, _ = example.inputs
    query = heads_interleaved(query)
    leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    torch.library.opcheck(operators.flex_attention.default, operator_inputs(example, *leaves))

    inputs = operator_inputs(example, query, key, value)
    output, lse, saved = operators.flex_attention(*inputs)
    arguments = *inputs, output, lse, saved, grad_output, torch.ones_like(lse)
    torch.library.opcheck(operators.flex_attention_backward.default, arguments)

    traced = _tracer.trace(_tracer.Mods(mask=example.mask_mod), query.device)
    arguments = *traced, [1, 1, 40, 40], 16, 8, query.device
    torch.library.opcheck(operators.classify_blocks.default, arguments)


LAYOUTS = {
    "misaligned": misaligned,
    "heads inside tokens": heads_interleaved,
    "rows not contiguous": transposed,
    "odd row stride": odd_row_stride,
    "every other element": every_other_element,
    "expanded heads": lambda x: x[:, :1].expand_as(x),
    "expanded rows": lambda x: x[..., :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_takes_any_strides_and_storage_offset(example, layout):
    inputs = Inputs(*[LAYOUTS[layout](tensor) for tensor in example.inputs[:4]])
    results = example.run(inputs=inputs)
    wanted = example.run(inputs=Inputs(*[tensor.contiguous().clone() for tensor in inputs[:4]]))
    assert torch.equal(results.output, wanted.output)
    torch.testing.assert_close(results, wanted)
    for tensor in (results.output, *results[2:]):
        dense = tensor.transpose(1, 2) if layout == "heads inside tokens" else tensor
        assert dense.is_contiguous()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("queries", "value_dim"), [(150, 64), (150, 40), (2, 64)])
def test_asking_for_the_output_alone_changes_nothing_in_it(device, layout, queries, value_dim):
    shape = Shape(queries, 150, head_dim=64, value_dim=value_dim)
    inputs = [LAYOUTS[layout](tensor) for tensor in random_inputs(shape, device)[:3]]
    wanted, _ = flex_attention(*inputs, return_lse=True)
    torch.testing.assert_close(flex_attention(*inputs), wanted, rtol=0, atol=0, check_stride=True)


def test_output_gradient_may_be_one_expanded_element(example):
    one = example.inputs.query.new_ones(()).expand_as(example.inputs.grad_output)
    inputs = example.inputs._replace(grad_output=one)
    example.check(example.run(inputs=inputs), inputs)


@pytest.mark.parametrize("unused", ["output", "lse"])
def test_upstream_gradient_with_no_memory_counts_as_zeros(example, unused):
    """That is what `sgn` sends back."""
    leaves = [tensor.requires_grad_() for tensor in example.inputs[:3]]
    results = dict(zip(("output", "lse"), example.attend(*leaves, return_lse=True), strict=True))
    nothing = results.pop(unused).sgn().sum()
    loss = results.popitem()[1].sum()
    wanted = torch.autograd.grad(loss, leaves, retain_graph=True)
    torch.testing.assert_close(
        torch.autograd.grad(loss + nothing, leaves, retain_graph=True), wanted
    )
    assert not any(gradient.any() for gradient in torch.autograd.grad(nothing, leaves))


def test_batched_upstream_gradients_are_refused(example):
    query, key, value, grad_output, _ = example.inputs
    output = example.attend(query.requires_grad_(), key, value)
    backward = functools.partial(torch.autograd.grad, output, query, retain_graph=True)
    with pytest.raises(NotImplementedError, match="flex_attention: batched gradients"):
        backward(grad_output[None], is_grads_batched=True)
    with pytest.raises(NotImplementedError, match=r"flex_attention: torch\.func transforms"):
        torch.vmap(backward)(grad_output[None])


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"), [(0, 2, 5, 5), (2, 0, 5, 5), (2, 2, 0, 5), (2, 2, 5, 0)]
)
@pytest.mark.parametrize("masked", [False, True])
def test_empty_tensors_give_zeros(device, batch, heads, queries, keys, masked):
    inputs = random_inputs(Shape(queries, keys, batch, heads, head_dim=64), device)
    leaves = [tensor.requires_grad_() for tensor in inputs[:3]]
    sizes = batch, heads, queries, keys
    mask = create_block_mask(lambda b, h, q, k: k <= q, *sizes, device) if masked else None
    output, lse = flex_attention(*leaves, block_mask=mask, return_lse=True)
    assert torch.equal(output, torch.zeros_like(inputs.query))
    assert torch.equal(lse, torch.full(sizes[:3], -math.inf, device=device))
    gradients = torch.autograd.grad(output, leaves, inputs.grad_output)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@pytest.mark.parametrize("key_heads", [0, 2])
def test_no_query_heads_give_zero_gradients(device, key_heads):
    inputs = random_inputs(Shape(5, 7, head_dim=64), device)
    query, key = inputs.query[:, :0].requires_grad_(), inputs.key[:, :key_heads].requires_grad_()
    poison_free_memory(device)
    output = flex_attention(query, key, key, enable_gqa=True)
    assert torch.equal(torch.autograd.grad(output.sum(), key)[0], torch.zeros_like(key))


def test_meta_tensors_give_shapes():
    query, value = torch.empty(2, 3, 5, 8, device="meta"), torch.empty(2, 3, 5, 4, device="meta")
    mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, 5, 5, "meta")
    output, lse = flex_attention(query, query, value, block_mask=mask, return_lse=True)
    assert (output.shape, lse.shape) == (value.shape, (2, 3, 5))


def test_many_threads_may_call_at_once(device):
    def work(seed):
        example = Example(device, length=130 + seed, seed=seed)
        return example, [example.run() for _ in range(3)]

    for _, (example, runs) in in_many_threads(work, range(8)):
        for results in runs:
            example.check(results)


AFTER_FORK = """
import torch
from torchkeel.attention import flex_attention

def run():
    return flex_attention(x, x, x, mask_mod=lambda b, h, q, k: k <= q).tolist()

torch.set_num_threads(2)
x = torch.randn(1, 4, 300, 16)
wanted = run()
"""


def test_cpu_works_after_fork():
    assert_same_after_fork(AFTER_FORK)


@pytest.mark.parametrize("changed", ["slopes", "documents"])
def test_changing_a_capture_before_backward_is_caught(example, changed):
    query, key, value = example.inputs[:3]
    output = example.attend(query.requires_grad_(), key, value)
    getattr(example, changed).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_double_backward_raises(example):
    query, key, value = example.inputs[:3]
    output = example.attend(query.requires_grad_(), key, value)
    (gradient,) = torch.autograd.grad(output.sum(), query, create_graph=True)
    with pytest.raises(NotImplementedError, match="flex_attention: the second derivative"):
        (gradient.square().sum() + query.sum()).backward()


@pytest.mark.gpu
def test_work_is_queued_on_the_current_stream():
    example = Example("cuda")
    inputs = Inputs(*example.inputs[:4])
    stale = Inputs(*[torch.full_like(tensor, math.nan) for tensor in inputs[:4]])
    example.check(on_a_busy_side_stream(lambda each: example.run(inputs=each), stale, inputs))


def with_new_block_mask(example):
    def attend(query, key, value):
        length = query.size(2)
        mask = create_block_mask(example.mask_mod, None, None, length, length, query.device)
        return flex_attention(query, key, value, example.score_mod, mask)

    return attend


@pytest.mark.gpu
def test_cuda_graph_replays_with_new_inputs_and_captures():
    example, later = Example("cuda"), Example("cuda", seed=1)
    attend = with_new_block_mask(example)
    graph, results = captured_after_warm_up(lambda: example.run(attend))

    def tensors(of):
        return *of.inputs[:4], of.slopes, of.documents

    fill(tensors(example), tensors(later))
    for _ in range(2):  # The second finds whatever the first left in its scratch memory.
        graph.replay()
        later.check(results)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_synchronises():
    example, cpu_scalar = Example("cuda"), torch.tensor(3)
    lists = example.block_mask.kv_num_blocks, example.block_mask.kv_indices
    with torch_must_not_synchronise():
        results = example.run(with_new_block_mask(example))
        type(example.block_mask).from_kv_blocks(*lists)
        create_block_mask(lambda b, h, q, k: abs(q - k) <= cpu_scalar, 1, 1, 7, 7, "cuda")
    example.check(results)


@pytest.mark.gpu
def test_the_host_does_not_wait_for_the_gpu():
    example = Example("cuda")
    attend = with_new_block_mask(example)
    example.run(attend)
    with without_waiting():
        example.run(attend)


@pytest.mark.parametrize("order", [*itertools.permutations(range(4))], ids=str)
def test_results_have_the_strides_that_the_fake_kernels_promise(order):
    def strides(device, step):
        shape = [(2, 3, 5, 8 * step)[dim] for dim in order]
        back = [order.index(dim) for dim in range(4)]
        query = torch.zeros(shape, device=device).permute(back)[..., :8].requires_grad_()
        inputs = query, query[:1].expand_as(query), query[..., :4]
        output = flex_attention(*inputs)
        gradients = torch.autograd.grad(output, inputs[1:], torch.zeros_like(output))
        return [tensor.stride() for tensor in (output, *gradients)]

    for step in 1, 2:
        assert strides("cpu", step) == strides("meta", step)
