"""What holds for every operator of the library, for the recurrent layers."""

import copy
import functools

import pytest
import torch
from layouts import every_other_element, misaligned
from nests import each
from operator_rules import (
    OperatorSpy,
    assert_refuses_transforms,
    assert_same_after_fork,
    compiled_once,
    compiled_whole,
    in_many_threads,
    on_a_busy_side_stream,
    replays,
)
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from twins import (
    DEEP,
    HIDDEN,
    INPUTS,
    assert_close,
    assert_same,
    evaluate,
    every_cell,
    make,
    random,
    random_arguments,
    random_state,
    remade,
    tensors_of,
    with_gradients,
)

operators = torch.ops.torchkeel

LAYOUTS = {
    "reversed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "gaps": lambda x: every_other_element(x, offset=1),
    "misaligned": misaligned,
    "broadcast": lambda x: x[..., :1].expand(x.shape),
}


@every_cell
@pytest.mark.parametrize("layout", LAYOUTS)
def test_takes_any_strides_and_storage_offset(device, cell, layout):
    def run(arrange):
        layer = make(cell, device)
        weights = {name: arrange(weight) for name, weight in layer.state_dict().items()}
        layer.load_state_dict(weights, assign=True)
        arguments = remade(arrange, random_arguments(layer))
        results = tensors_of(layer(**arguments))
        sources = [x for x in (*tensors_of(arguments), *layer.parameters()) if x.requires_grad]
        upstream = [arrange(result.detach()) for result in results]
        return results, torch.autograd.grad(results, sources, upstream)

    assert_close(run(LAYOUTS[layout]), run(lambda x: LAYOUTS[layout](x).contiguous().clone()))


@every_cell
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
def test_empty_input_leaves_the_state_as_it_was(device, cell, steps, batch):
    layer = make(cell, device, **DEEP)
    arguments = random_arguments(layer, steps, batch)
    output, state = layer(**arguments)
    assert output.shape == (steps, batch, 2 * HIDDEN)
    assert_same(state, arguments["hx"])
    sum(x.sum() for x in tensors_of((output, state))).backward()
    assert all(x.grad.eq(1).all() for x in tensors_of(arguments["hx"]))
    assert not any(weight.grad.any() for weight in layer.parameters())


@every_cell
def test_upstream_gradient_with_no_memory_counts_as_zeros(device, cell):
    layer = make(cell, device)
    input = random(layer, 4, 3, INPUTS)
    output, last, *_ = tensors_of(layer(input))
    wanted = torch.autograd.grad(last.sum(), input, retain_graph=True)
    assert_same(torch.autograd.grad(output.sgn().sum() + last.sum(), input), wanted)


def test_meta_tensors_give_shapes():
    layer = make("LSTM", proj_size=4, **DEEP)
    wanted = evaluate(layer, random_arguments(layer))
    results = evaluate(layer.to("meta"), random_arguments(layer))
    assert [x.shape for x in results] == [x.shape for x in wanted]


@every_cell
def test_inference_mode_and_no_grad_change_nothing(device, cell):
    layer = make(cell, device, **DEEP)
    arguments = random_arguments(layer)
    wanted = layer(**arguments)
    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            results = layer(**remade(torch.clone, arguments))
        assert not any(result.requires_grad for result in tensors_of(results))
        assert_same(results, wanted)


@every_cell
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_autocast_runs_the_layer_in_its_dtype(device, cell, input_dtype):
    layer = make(cell, device, num_layers=2)
    arguments = random_arguments(layer)
    arguments["input"] = remade(lambda x: x.to(input_dtype), arguments["input"])
    with torch.autocast(device, torch.bfloat16):
        results = layer(**arguments)
    low = remade(lambda x: x.bfloat16() if x.is_floating_point() else x, arguments)
    wanted = evaluate(copy.deepcopy(layer).bfloat16(), low)
    assert {result.dtype for result in tensors_of(results)} == {torch.bfloat16}
    assert_same(each(torch.Tensor.bfloat16, with_gradients(results, layer, arguments)), wanted)


def test_autocast_leaves_float64_alone():
    layer = make("GRU").double()
    arguments = random_arguments(layer)
    with torch.autocast("cpu"):
        results = layer(**arguments)
    assert_same(results, layer(**arguments))


@every_cell
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(device, cell, reentrant):
    def gradients(wrap):
        layer = make(cell, device, num_layers=2, dropout=0.5)
        arguments = random_arguments(layer)
        input = arguments.pop("input")
        wrap(lambda x: layer(x, **arguments)[0], input).sin().sum().backward()
        return [input.grad, *(weight.grad for weight in layer.parameters())]

    checkpointed = functools.partial(checkpoint, use_reentrant=reentrant)
    assert_same(gradients(checkpointed), gradients(lambda run, x: run(x)))


def test_compiles_whole_and_once_for_any_batch_and_steps(device):
    layer = make("LSTM", device, precision="auto")
    compiled = compiled_once(layer)
    for steps, batch in (4, 3), (7, 5):
        arguments = random_arguments(layer, steps, batch)
        del arguments["reset_states"]
        assert_same(evaluate(layer, arguments, compiled), evaluate(layer, arguments))


@pytest.mark.parametrize(
    ("cell", "options", "all_states"),
    [("LSTM", {"proj_size": 4, **DEEP}, True), ("GRU", {"bias": False, "num_layers": 2}, False)],
)
def test_every_argument_compiles(device, cell, options, all_states):
    layer = make(cell, device, **options)
    arguments = random_arguments(layer) | {"all_states": all_states}
    compiled = compiled_whole(layer)
    assert_close(evaluate(layer, arguments, compiled), evaluate(layer, arguments))


def test_compiled_layer_follows_autocast_and_inference_mode(device):
    layer = make("GRU", device, batch_first=True)
    compiled = compiled_whole(layer)
    input, hx = random(layer, 3, 4, INPUTS).bfloat16().detach(), random_state(layer, 1, 3).detach()
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        assert_same(compiled(input, hx), layer(input, hx))


@pytest.mark.any_torch
def test_packed_sequences_run_under_compile_with_graph_breaks():
    torch.compiler.reset()
    layer = make("GRU", bidirectional=True)
    packed = pack_padded_sequence(torch.randn(3, 2, INPUTS), [1, 3], enforce_sorted=False)
    assert_same(torch.compile(layer, backend="eager")(packed), layer(packed))


def test_program_exported_for_inference_can_still_be_trained(device):
    layer = make("LSTM", device)
    arguments = random_arguments(layer)
    with torch.no_grad():
        exported = torch.export.export(layer, (), arguments).module()
    assert_same(evaluate(exported, arguments), evaluate(layer, arguments))


def layer_arguments(cell, device):
    """Those that both operators start with."""
    layer = make(cell, device, **({"proj_size": 4} if cell == "LSTM" else {}))
    input, hx, resets, entering = random_arguments(layer).values()
    entering = remade(lambda x: x[:, :, 0], entering)
    states = (*hx, *entering) if cell == "LSTM" else (None, hx, None, entering, None)
    return input, *layer.parameters(), *states, resets, layer.mode, "ieee", False


@every_cell
def test_passes_opcheck(device, cell):
    layer, all_states = layer_arguments(cell, device), cell == "LSTM"
    torch.library.opcheck(operators.rnn.default, (*layer, all_states, True))

    layer = each(torch.Tensor.detach, layer)
    *results, gates = operators.rnn(*layer, all_states, True)
    output, cells = operators.rnn(*layer, True, True)[:2]
    wanted = [tensor is not None for tensor in layer[:10]]
    arguments = *layer, output, cells, gates, *results, wanted
    torch.library.opcheck(operators.rnn_backward.default, arguments)


@pytest.mark.any_torch
@pytest.mark.parametrize("packed", [False, True], ids=["batch-first", "packed"])
def test_other_layouts_pass_opcheck(packed):
    layer = make("RNN")
    input = random(layer, 6, INPUTS) if packed else random(layer, 3, 2, INPUTS)
    tensors = input, *layer.parameters(), None, random_state(layer, 1, 3), *[None] * 4
    layout = not packed, torch.tensor([3, 2, 1]) if packed else None
    arguments = *tensors, "RNN_TANH", "ieee", True, False, True, *layout
    torch.library.opcheck(operators.rnn.default, arguments)


def which_are_made(operator, arguments, results):
    return [result is not None for result in results]


def test_nothing_is_made_for_a_gradient_that_nobody_wants(device):
    layer = make("LSTM", device).requires_grad_(False)
    arguments = each(torch.Tensor.detach, random_arguments(layer))
    with OperatorSpy(which_are_made) as calls:
        layer(**arguments)
        layer.bias_hh_l0.requires_grad_()
        layer(**arguments)[0].sum().backward()
    inference, training, backward = calls.seen
    assert inference == [True, False, True, True, False]  # Neither cells nor gates.
    assert training == [True] * 5
    assert backward == [index == 4 for index in range(10)]


@every_cell
def test_each_gradient_alone_is_what_it_is_among_the_others(device, cell):
    layer = make(cell, device)
    arguments = random_arguments(layer)
    sources = [x for x in (*tensors_of(arguments), *layer.parameters()) if x.requires_grad]
    gradients = evaluate(layer, arguments)[-len(sources) :]
    for source, wanted in zip(sources, gradients, strict=True):
        for other in sources:
            other.requires_grad_(other is source)
        assert_close(evaluate(layer, arguments)[-1], wanted)


@pytest.mark.parametrize(("cell", "floats_per_unit"), [("LSTM", 6), ("GRU", 5), ("RNN", 2)])
def test_only_the_trace_is_kept_for_the_backward_pass(device, cell, floats_per_unit):
    layer = make(cell, device, batch_first=True)
    input, hx = random(layer, 3, 4, INPUTS), random_state(layer, 1, 3)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(input, hx)
    given = {x.data_ptr() for x in (input, *tensors_of(hx), *layer.parameters())}
    kept = sum(x.numel() for x in saved if x.data_ptr() not in given)
    assert kept == 3 * 4 * HIDDEN * floats_per_unit


@pytest.mark.parametrize(
    ("batch_first", "leading"), [(False, (1, 3)), (True, (3, 4))], ids=["a step", "batch-first"]
)
def test_eager_call_makes_one_native_call_and_no_other_tensor_operation(batch_first, leading):
    layer = make("LSTM", batch_first=batch_first)
    input, hx = random(layer, *leading, INPUTS), random_state(layer, 1, 3)
    upstream = torch.ones(*leading, HIDDEN)
    with torch.autograd.profiler.profile() as profile:
        torch.autograd.grad(layer(input, hx)[0], input, upstream)
    names = [event.name for event in profile.function_events if "empty" not in event.name]
    operations = [name for name in names if name.startswith(("aten::", "torchkeel::"))]
    assert operations == ["torchkeel::_rnn", "torchkeel::_rnn_backward_into"]


def test_packed_batch_keeps_only_its_real_steps(device):
    layer, lengths = make("LSTM", device), [9, 2, 1]
    packed = pack_padded_sequence(random(layer, 9, 3, INPUTS), lengths)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(packed)
    given = {x.data_ptr() for x in (packed.data, *layer.parameters())}
    assert sum(x.numel() for x in saved if x.data_ptr() not in given) == sum(lengths) * HIDDEN * 6


@every_cell
@pytest.mark.parametrize("options", [{}, {"batch_first": True, "bias": False}], ids=str)
def test_stacked_layers_without_gradients_take_one_call_and_give_the_same(device, cell, options):
    layer = make(cell, device, num_layers=3, **options)
    input, hx = random(layer, 5, 5, INPUTS), random_state(layer, 3, 5)
    resets = torch.eye(5, device=device).roll(1, 0)
    wanted = layer(input, hx, resets=resets)
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        results = layer(input, hx, resets=resets)
    torch.testing.assert_close(results, wanted)
    names = [event.name for event in profile.function_events]
    assert [name for name in names if name.startswith("torchkeel::")] == ["torchkeel::_rnn_stack"]
    with torch.no_grad(), pytest.raises(ValueError, match=r"hx.* must have shape \[3, 5, "):
        layer(input, random_state(layer, 2, 5))


@every_cell
def test_backward_pass_can_be_repeated_but_not_differentiated(device, cell):
    layer = make(cell, device)
    input = random(layer, 4, 3, INPUTS)
    loss = layer(input)[0].sum()
    (gradient,) = torch.autograd.grad(loss, input, create_graph=True)
    assert_same(torch.autograd.grad(loss, input), gradient)
    with pytest.raises(NotImplementedError, match=f"{cell}: the second derivative"):
        gradient.sum().backward()


@every_cell
def test_vectorised_jacobian_is_the_plain_one(cell):
    layer = make(cell, bidirectional=True)
    input = random(layer, 2, 2, INPUTS)
    jacobian = functools.partial(torch.autograd.functional.jacobian, lambda x: layer(x)[0], input)
    assert_same(jacobian(vectorize=True), jacobian())
    with pytest.raises(NotImplementedError, match=f"{cell}: the second derivative"):
        jacobian(vectorize=True, create_graph=True)


def test_tangents_and_transforms_are_refused_instead_of_dropped(device):
    layer, input = make("GRU", device), torch.ones(2, 3, INPUTS, device=device)
    assert_refuses_transforms("GRU", layer, input)


def test_many_threads_share_one_layer(device):
    layer = make("LSTM", device, **DEEP)
    calls = [random_arguments(layer, batch=batch) for batch in range(1, 9)]
    for arguments, results in in_many_threads(functools.partial(evaluate, layer), calls * 2):
        assert_close(results, evaluate(layer, arguments))


EAGER_AND_AFTER_FORK = """
import sys, torch
from torchkeel.rnn import LSTM

torch.set_num_threads(3)
layer, x = LSTM(32, 32), torch.randn(8, 96, 32)
output, _ = layer(x)
torch.autograd.grad(output[0, 0, 0], layer.weight_hh_l0)
assert not {"torch._dynamo", "torch._inductor"} & sys.modules.keys()
assert not torch.cuda.is_initialized()
run, wanted = torch.no_grad()(lambda: layer(x)[0].tolist()), output.tolist()
"""


def test_cpu_needs_no_compiler_and_works_after_fork():
    assert_same_after_fork(EAGER_AND_AFTER_FORK)


def detached_evaluation(layer, arguments):
    """Lets go of the autograd graph, whose nodes remember the stream that they were made on."""
    return each(torch.Tensor.detach, evaluate(layer, arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, 4])
def test_work_is_queued_on_the_current_stream_without_waiting(steps):
    layer = make("LSTM", "cuda")
    run = functools.partial(detached_evaluation, layer)
    arguments, stale = random_arguments(layer, steps), random_arguments(layer, steps)
    wanted = run(arguments)
    assert_close(on_a_busy_side_stream(run, stale, arguments), wanted)


@pytest.mark.gpu
@every_cell
@pytest.mark.parametrize("steps", [1, 4])
def test_cuda_graph_replays_with_new_inputs_and_weights(cell, steps):
    layer = make(cell, "cuda", **DEEP)
    run, first = functools.partial(detached_evaluation, layer), random_arguments(layer, steps)
    run(first)

    def with_new_weights():
        for _ in range(2):
            layer.reset_parameters()
            yield random_arguments(layer, steps)

    for later, results in replays(run, first, with_new_weights()):
        assert_close(results, run(later))


@pytest.mark.gpu
def test_cuda_graph_replays_a_packed_batch():
    layer = make("GRU", "cuda", bidirectional=True, precision="tf32").requires_grad_(False)
    packed = pack_padded_sequence(torch.randn(5, 3, INPUTS, device="cuda"), [5, 2, 1])

    def run(data):
        output, last = layer(packed._replace(data=data))
        return output.data, last

    run(packed.data)
    for later, results in replays(run, packed.data, [torch.randn_like(packed.data)]):
        assert_same(results, run(later))
