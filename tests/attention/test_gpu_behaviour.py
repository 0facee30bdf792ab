"""What a call costs besides time, and that it repeats exactly."""

import contextlib
import math

import pytest
import torch
from operator_rules import assert_repeats_exactly
from reference import (
    FORMS,
    Shape,
    assert_matches,
    document_ids,
    mask_options,
    random_inputs,
    run,
)

from torchkeel import _native
from torchkeel.attention import explain, flex_attention
from torchkeel.bench.attention import probes
from torchkeel.bench.attention.layers import Layer
from torchkeel.bench.worker import Worker
from torchkeel.testing.attention.oracle import Oracle
from torchkeel.testing.attention.workloads import (
    alibi,
    block_diagonal,
    causal,
    causal_documents,
    window,
)

REPEATS = 1000


@pytest.mark.gpu
def test_gpu_runs_its_back_end(gpu_backend):
    assert explain(*random_inputs(Shape(5, 5), "cuda")[:3], alibi).backend == gpu_backend


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_new_lengths_and_captured_values_cause_no_compile(form):
    def check(shape, seed):
        inputs = random_inputs(shape, "cuda")
        length = max(shape.queries, shape.keys)
        mask_mod = causal_documents(document_ids(shape.batch, length, "cuda", seed))
        results = run(inputs, **mask_options(form, mask_mod, inputs))
        assert_matches(Oracle(inputs, mask_mod=mask_mod), results)

    check(Shape(256, 256), seed=0)
    before = _native.jit_statistics()
    assert before.compiles + before.disk_hits > 0
    shapes = [Shape(256, 256), Shape(1, 1), Shape(77, 1000), Shape(1500, 130, batch=3, heads=5)]
    for seed, shape in enumerate(shapes, start=1):
        check(shape, seed)
        assert _native.jit_statistics() == before, shape


@pytest.mark.gpu
def test_a_forward_pass_that_needs_gradients_also_readies_the_backward_pass():
    def unseen(score, b, h, q, k):
        return score * 0.8125 + (q ^ k) % 3

    query, key, value, grad_output, _ = random_inputs(Shape(150, 150), "cuda")
    output = flex_attention(query.requires_grad_(), key, value, unseen)
    before = _native.jit_statistics()
    output.backward(grad_output)
    assert _native.jit_statistics() == before


def test_extra_memory_is_linear_in_the_length(device, tmp_path):
    layer = Layer(batch=1, heads=4, length=16384, head_dim=128, layout="heads")
    if device == "cuda":
        measured = probes.memory(layer)
    else:
        # Resident memory tells something only in a process that has freed none yet.
        layer = layer._replace(device="cpu", heads=1, length=6144, head_dim=16)
        environment = probes.fresh_environment(str(tmp_path))
        with contextlib.closing(Worker(300, environment, math.inf)) as worker:
            measured = worker.call(probes.memory, layer)

    at_length, at_twice = measured["extra_bytes"]
    slack = 2**21  # Allocators round up.
    assert at_twice <= 2 * at_length + slack
    assert at_twice < measured["score_matrix_bytes"][1] / 8


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_dim", "score_mod", "mask_mod"),
    [
        (torch.bfloat16, 128, None, None),
        (torch.bfloat16, 128, None, window),
        (torch.float16, 64, alibi, causal),
    ],
    ids=["plain", "window", "causal_alibi"],
)
def test_repeats_give_the_same_bits(dtype, head_dim, score_mod, mask_mod):
    """A race shows as a difference. The query's gradient is summed atomically, so it may round."""
    shape = Shape(777, 900, batch=4, heads=18, key_heads=6, head_dim=head_dim)
    inputs = random_inputs(shape, "cuda", dtype)
    oracle = Oracle(inputs, score_mod, mask_mod)
    first = run(inputs, score_mod, mask_mod=mask_mod)
    assert_matches(oracle, first)

    lowest = highest = first.grad_query

    def again():
        nonlocal lowest, highest
        results = run(inputs, score_mod, mask_mod=mask_mod, poison=False)
        lowest, highest = lowest.minimum(results.grad_query), highest.maximum(results.grad_query)
        return results._asdict()

    exact = {name: getattr(first, name) for name in ("output", "lse", "grad_key", "grad_value")}
    assert_repeats_exactly(exact, again, REPEATS)
    for extreme in lowest, highest:
        assert_matches(oracle, first._replace(grad_query=extreme))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
def test_items_of_one_tile_repeat_their_output_exactly(head_dim):
    """Buffers are reused soonest here. One that is released too early spoils a rare row."""
    shape = Shape(260, 900, batch=10, heads=15, key_heads=5, head_dim=head_dim)
    inputs = [x.detach() for x in random_inputs(shape, "cuda", torch.bfloat16)[:3]]
    options = {"mask_mod": block_diagonal, "enable_gqa": True}
    first = flex_attention(*inputs, **options)
    differences = sum((flex_attention(*inputs, **options) != first).sum() for _ in range(REPEATS))
    assert differences == 0
