"""Under torch.compile, closures are traced inside the compiled function and follow their inputs."""

import functools

import pytest
import torch
from example import Example
from functorch.compile import make_boxed_func
from layouts import heads_interleaved
from operator_rules import compiled_once, compiled_whole
from probes import one_by_one
from test_aliases import ALIASES
from test_tracer import EXPRESSIONS
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as torch_flex
from torch.utils.checkpoint import checkpoint

from torchkeel.attention import (
    AuxRequest,
    TraceError,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
    mods,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def attend_with_closures(query, key, value, slopes, block_mask):
    def score_mod(score, b, h, q, k):
        score -= slopes[h] * (q - k)
        return score

    return flex_attention(query, key, value, score_mod, block_mask)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_new_captures_and_block_masks_need_no_recompile(device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = compiled_whole(attend_with_closures, backend=counter)
    for seed in range(2):
        example = Example(device, seed=seed)
        attend = functools.partial(compiled, slopes=example.slopes, block_mask=example.block_mask)
        example.check(example.run(attend))
    assert counter.frame_count == 1


def test_no_argument_in_the_graph_has_a_line_break():
    """Inductor describes a GPU kernel's nodes in comments, and does not escape them."""
    described = []

    def describe(graph, inputs):
        described.extend(node.format_node() for node in graph.graph.nodes)
        return make_boxed_func(graph)

    def layer(query):
        block_mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, 9, 9, "cpu")
        return flex_attention(query, query, query, lambda s, b, h, q, k: s * 2, block_mask)

    compiled_whole(layer, backend=aot_autograd(fw_compiler=describe))(torch.ones(1, 1, 9, 8))
    assert sum("return " in text and "torchkeel" in text for text in described) == 2
    assert not any("\n" in text for text in described)


def test_one_graph_serves_new_lengths(device):
    compiled = compiled_once(attend_with_closures, "aot_eager")
    for length in (300, 401, 150):
        example = Example(device, length)
        attend = functools.partial(compiled, slopes=example.slopes, block_mask=example.block_mask)
        example.check(example.run(attend))


def test_dynamic_shapes_trace_the_call_once():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = compiled_whole(flex_attention, backend=counter, dynamic=True)
    for length in (9, 20):
        x = torch.randn(2, 3, length, 8)
        assert torch.equal(compiled(x, x, x), flex_attention(x, x, x))
    assert counter.frame_count == 1


def test_inductor_compiles_a_block_mask_made_inside(device):
    def layer(query, key, value, slopes, documents):
        mask_mod = and_masks(
            lambda b, h, q, k: documents[q] == documents[k], lambda b, h, q, k: k <= q
        )
        length = query.size(2)
        mask = create_block_mask(mask_mod, None, None, length, length, query.device)
        return attend_with_closures(query, key, value, slopes, mask)

    compiled = compiled_whole(layer, backend="inductor", dynamic=True)
    for length in (300, 150):
        example = Example(device, length)
        attend = functools.partial(compiled, slopes=example.slopes, documents=example.documents)
        by_token = map(heads_interleaved, example.inputs[:3])
        inputs = type(example.inputs)(*by_token, example.inputs.grad_output)
        example.check(example.run(attend, inputs))


def test_flex_attention_itself_compiles_with_torchs_block_mask():
    example = Example("cpu")
    mask = torch_flex.create_block_mask(example.mask_mod, None, None, 150, 150, "cpu")
    options = {"score_mod": example.score_mod, "block_mask": mask}
    example.check(example.run(functools.partial(compiled_whole(flex_attention), **options)))


def test_checkpointing_and_autocast_inside_give_eagers_bits():
    example = Example("cpu")

    def attend(*tensors):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(example.attend, *tensors, use_reentrant=False)

    inputs = example.inputs._replace(grad_output=example.inputs.grad_output.bfloat16())
    wanted = example.run(attend, inputs)
    assert wanted.output.dtype == torch.bfloat16
    torch.testing.assert_close(example.run(compiled_whole(attend), inputs), wanted, rtol=0, atol=0)


def test_lse_grouped_heads_and_a_broadcast_batch_give_eagers_gradients():
    def loss(query, key):
        request = AuxRequest(lse=True)
        output, aux = flex_attention(query, key, key, enable_gqa=True, return_aux=request)
        return output.square().sum() + aux.lse.sum()

    leaves = [torch.randn(size, requires_grad=True) for size in [(2, 4, 9, 8), (1, 2, 5, 8)]]
    actual = torch.autograd.grad(compiled_whole(loss)(*leaves), leaves)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(*leaves), leaves))


def test_changing_numbers_in_a_closure_are_followed():
    def attend(x, window, gain):
        offset = x.size(2) - 3
        return flex_attention(
            x[:, :, offset:],
            x,
            x,
            lambda score, b, h, q, k: score * gain,
            scale=gain / 4,
            mask_mod=lambda b, h, q, k: (q + offset - k < window) & (k <= q + offset),
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = compiled_whole(attend, backend=counter)
    for length, window in [(9, 2), (10, 3), (11, 4), (20, 7)]:
        x = torch.randn(1, 2, length, 8)
        assert torch.equal(compiled(x, window, 0.5), attend(x, window, 0.5))
    assert counter.frame_count == 2  # The ints become symbolic at their first change.
    for gain in (1.5, 2.5, 3.5):
        assert torch.equal(compiled(x, window, gain), attend(x, window, gain))


def test_a_changing_float_needs_one_more_graph():
    def attend(x, cap, fill):
        def score_mod(score, b, h, q, k):
            return torch.where(k <= q, cap * torch.tanh(score / cap), fill)

        return flex_attention(x, x, x, score_mod)

    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(1, 2, 9, 8)
    compiled = compiled_whole(attend, backend=counter)
    for cap in (0.3, 0.6, 0.7, 50.0):
        torch.testing.assert_close(compiled(x, cap, -torch.inf), attend(x, cap, -torch.inf))
    assert counter.frame_count == 2


@pytest.mark.parametrize("expressions", [EXPRESSIONS, ALIASES], ids=["values", "aliases"])
def test_the_tracers_expressions_mean_the_same(expressions):
    tables = {name: one_by_one(expression, 5, 5) for name, expression in expressions.items()}

    def agreement(expression, wanted):
        return create_mask(lambda b, h, q, k: expression(q, k) == wanted[q, k], 1, 1, 5, 5, "cpu")

    @compiled_whole
    def agreements():
        return {name: agreement(expressions[name], tables[name]) for name in tables}

    assert [name for name, agrees in agreements().items() if not agrees.all()] == []


def test_a_graph_break_in_a_modification_falls_back_to_eager():
    example = Example("cpu")

    def score_mod(*arguments):
        torch._dynamo.graph_break()
        return example.score_mod(*arguments)

    def attend(query, key, value):
        return flex_attention(query, key, value, score_mod, example.block_mask)

    example.check(example.run(torch.compile(attend, backend="aot_eager")))


def test_branching_on_a_traced_value_is_still_an_error():
    x = torch.randn(1, 1, 4, 8)
    with pytest.raises(TraceError, match="a branch on a traced value"):
        torch.compile(flex_attention, backend="aot_eager")(
            x, x, x, lambda score, b, h, q, k: score if q > k else -score
        )


def test_export_leaves_a_dynamic_length_unbounded():
    class Layer(torch.nn.Module):
        def forward(self, x, offsets):
            ids = mods.document_ids(offsets, x.size(2))
            return flex_attention(x, x, x, mask_mod=mods.documents(ids))

    short, long, offsets = torch.randn(1, 2, 9, 8), torch.randn(1, 2, 30, 8), torch.tensor([0, 5])
    lengths = {2: torch.export.Dim("length")}, None
    exported = torch.export.export(Layer(), (short, offsets), dynamic_shapes=lengths)
    assert torch.equal(exported.module()(long, offsets), Layer()(long, offsets))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_modification(strict):
    class Layer(torch.nn.Module):
        def forward(self, x, slopes):
            return attend_with_closures(x, x, x, slopes, None)

    x, slopes = torch.randn(1, 2, 9, 8), torch.rand(2)
    exported = torch.export.export(Layer(), (x, slopes), strict=strict)
    assert torch.equal(exported.module()(x, 2 * slopes), Layer()(x, 2 * slopes))
