"""The layers do what torch.nn's layers do, and resets mean the same in every layout."""

import copy
import inspect

import pytest
import torch
from copies import through_torch_save
from nests import each
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, unpack_sequence
from twins import (
    DEEP,
    HIDDEN,
    INPUTS,
    assert_close,
    assert_same,
    count_of,
    evaluate,
    every_cell,
    for_twin,
    make,
    random,
    random_arguments,
    random_state,
    tensors_of,
    twin_of,
    with_gradients,
)

from torchkeel import rnn

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")

CONFIGURATIONS = [
    *(
        (cell, options)
        for cell in ("LSTM", "GRU")
        for options in ({}, {"bias": False}, {"num_layers": 3}, {"batch_first": True, **DEEP})
    ),
    ("LSTM", {"proj_size": 4, **DEEP}),
    ("LSTM", {"proj_size": 4, "bias": False, "batch_first": True}),
    ("RNN", {"batch_first": True, **DEEP}),
    ("RNN", {"nonlinearity": "relu", "num_layers": 2}),
]
every_configuration = pytest.mark.parametrize(("cell", "options"), CONFIGURATIONS, ids=str)


@every_configuration
def test_same_seed_gives_the_same_parameters_and_attributes(cell, options):
    layer = make(cell, precision="auto", **options)
    torch.manual_seed(0)
    theirs = getattr(torch.nn, cell)(INPUTS, HIDDEN, **options)
    layer.flatten_parameters()
    assert list(layer.state_dict()) == list(theirs.state_dict())
    assert_same(layer.all_weights, theirs.all_weights)
    assert repr(layer) == repr(theirs)
    for name in theirs.__constants__:
        assert getattr(layer, name) == getattr(theirs, name)


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_constructor_takes_torchs_arguments_in_order(cell):
    theirs = list(inspect.signature(torch.nn.RNNBase).parameters.values())[1:]
    theirs = [(x.name, x.default) for x in theirs if cell == "LSTM" or x.name != "proj_size"]
    ours = inspect.signature(getattr(rnn, cell)).parameters.values()
    assert [(x.name, x.default) for x in ours if x.kind != x.KEYWORD_ONLY] == theirs
    keywords = [("proj_size", 0)] * (cell == "GRU") + [("precision", "auto")]
    assert [(x.name, x.default) for x in ours if x.kind == x.KEYWORD_ONLY] == keywords


def test_plain_layer_takes_its_nonlinearity_fourth():
    layer = rnn.RNN(INPUTS, HIDDEN, 1, "relu", False)
    assert (layer.nonlinearity, layer.mode, layer.bias) == ("relu", "RNN_RELU", False)


@every_configuration
@pytest.mark.parametrize("batch", [(), (3,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize("has_hx", [False, True])
def test_results_and_gradients_are_torchs(device, cell, options, batch, has_hx):
    layer = make(cell, device, **options)
    leading = (*batch, 5) if layer.batch_first else (5, *batch)
    arguments = {"input": random(layer, *leading, INPUTS)}
    if has_hx:
        arguments["hx"] = random_state(layer, count_of(layer), *batch)
    assert_close(evaluate(layer, arguments), evaluate(twin_of(layer), for_twin(arguments)))


@every_configuration
@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 5, 1, 4]], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("has_hx", [False, True])
def test_packed_sequences_give_torchs_results(device, cell, options, lengths, has_hx):
    def run(layer, input, hx):
        packed = pack_padded_sequence(input, lengths, enforce_sorted=lengths[0] == 5)
        output, last = layer(packed, hx)
        assert all(own is other for own, other in zip(output[1:], packed[1:], strict=True))
        return with_gradients((output, last), layer, (input, hx))

    layer = make(cell, device, **options)
    hx = random_state(layer, count_of(layer), 4) if has_hx else None
    arguments = random(layer, 5, 4, INPUTS), hx
    assert_close(run(layer, *arguments), run(twin_of(layer), *for_twin(arguments)))


@every_cell
@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("all_states", [False, True])
def test_packed_sequences_with_resets_are_each_run_alone(device, cell, has_states, all_states):
    layer, lengths = make(cell, device, **DEEP), [2, 5, 1, 4]
    arguments = random_arguments(layer, 5, 4)
    hx = arguments.pop("hx")
    if not has_states:
        del arguments["reset_states"]

    def pack(padded):
        return pack_padded_sequence(padded, lengths, enforce_sorted=False)

    packed = each(lambda x: pack(x).data, arguments) | {"input": pack(arguments["input"])}
    output, state = layer(**packed, hx=hx, all_states=all_states)

    for index, length in enumerate(lengths):

        def of_sequence(x, index=index):
            return x[:, index]

        def unpacked(data, index=index):
            return unpack_sequence(output._replace(data=data))[index]

        alone = each(lambda x, length=length: of_sequence(x)[:length], arguments)
        assert_close(
            (unpacked(output.data), each(unpacked if all_states else of_sequence, state)),
            layer(**alone, hx=each(of_sequence, hx), all_states=all_states),
        )


@every_cell
def test_reset_splits_a_sequence_into_two_calls_of_torchs_layer(device, cell):
    layer = make(cell, device, **DEEP)
    arguments = random_arguments(layer, steps=5)
    arguments["resets"].zero_()[2] = True
    input, hx, entering = for_twin([arguments[name] for name in ("input", "hx", "reset_states")])

    def by_direction(forward, reverse):
        is_reverse = torch.arange(4)[:, None, None] % 2 == 1
        pairs = zip(tensors_of(forward), tensors_of(reverse), strict=True)
        parts = tuple(torch.where(is_reverse, second, first) for first, second in pairs)
        return parts if cell == "LSTM" else parts[0]

    twin, boundary = twin_of(layer), each(lambda x: x[2].transpose(0, 1), entering)
    before, last_before = twin(input[:2], by_direction(hx, boundary))
    after, last_after = twin(input[2:], by_direction(boundary, hx))
    wanted = torch.cat([before, after]), by_direction(last_after, last_before)
    assert_close(evaluate(layer, arguments), with_gradients(wanted, twin, (input, hx, entering)))


@every_cell
def test_missing_reset_states_are_zeros(device, cell):
    layer = make(cell, device)
    arguments = random_arguments(layer)
    zeros = each(torch.zeros_like, arguments.pop("reset_states"))
    assert_close(evaluate(layer, arguments), evaluate(layer, arguments | {"reset_states": zeros}))


@every_cell
def test_all_states_are_the_last_states_of_every_prefix(device, cell):
    layer = make(cell, device, num_layers=2)
    input = random(layer, 4, 3, INPUTS)
    _, states = layer(input, all_states=True)
    for step in range(4):
        _, wanted = twin_of(layer)(for_twin(input)[: step + 1])
        assert_close(each(lambda x, step=step: x[step].transpose(0, 1), states), wanted)


@every_cell
@pytest.mark.parametrize("all_states", [False, True])
def test_resets_and_states_follow_the_layout_of_the_input(device, cell, all_states):
    layer, batch_first = (make(cell, device, batch_first=x, **DEEP) for x in (False, True))
    arguments = random_arguments(layer) | {"all_states": all_states}
    output, state = layer(**arguments)

    def swapped(tree):
        return each(lambda x: x.transpose(0, 1), tree)

    views = swapped(arguments) | {"hx": arguments["hx"]}
    for given in views, each(torch.Tensor.contiguous, views):
        assert_same(
            batch_first(**given), (swapped(output), swapped(state) if all_states else state)
        )
    for module in layer, batch_first:
        unbatched = module(**each(lambda x: x[:, 1], arguments))
        assert_close(unbatched, each(lambda x: x[:, 1], (output, state)))


@every_cell
@pytest.mark.parametrize("all_states", [False, True])
@pytest.mark.parametrize("steps", [0, 1])
def test_results_share_no_memory(device, cell, all_states, steps):
    layer = make(cell, device)
    input, hx = random(layer, steps, 3, INPUTS), random_state(layer, 1, 3)
    tensors = [x for x in tensors_of((hx, layer(input, hx, all_states=all_states))) if x.numel()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


@every_cell
def test_last_state_may_be_changed_in_place_before_the_backward_pass(device, cell):
    layer = make(cell, device)
    input = random(layer, 1, 3, INPUTS)

    def run(layer, input):
        output, state = layer(input)
        state = each(torch.clone, state) if isinstance(layer, torch.nn.LSTM) else state
        return with_gradients((output, each(lambda x: x.mul_(2), state)), layer, input)

    assert_close(run(layer, input), run(twin_of(layer), for_twin(input)))


@every_cell
def test_dropout_acts_between_layers_and_only_in_training(device, cell):
    layer = make(cell, device, num_layers=2, dropout=0.5)
    first, second = make(cell, device), getattr(rnn, cell)(HIDDEN, HIDDEN, precision="ieee")
    for index, single in enumerate((first, second.to(device))):
        single.load_state_dict(
            dict(zip(single.state_dict(), layer.all_weights[index], strict=True))
        )
    input = random(layer, 4, 3, INPUTS)
    for training in True, False:
        torch.manual_seed(1)
        output, _ = layer.train(training)(input)
        torch.manual_seed(1)
        dropped = torch.nn.functional.dropout(first(input)[0], 0.5, training)
        assert_same(output, second(dropped)[0])


@every_cell
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_copies_keep_the_precision_and_have_their_own_weights(device, cell, duplicate):
    layer = make(cell, device, **DEEP)
    arguments = random_arguments(layer)
    wanted, other = evaluate(layer, arguments), duplicate(layer)
    layer.reset_parameters()
    assert repr(other).endswith("precision='ieee')")
    assert_same(evaluate(other, arguments), wanted)


@every_cell
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        torch.nn.utils.weight_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
    ids=["weight_norm", "weight_norm by hook", "prune"],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_reparametrised_weights_are_read_again_at_each_call(device, cell, change):
    layer = make(cell, device)
    twin, input = twin_of(layer), random(layer, 4, 3, INPUTS)
    for module in layer, twin:
        change(module, "weight_hh_l0")
    for _ in range(2):
        arguments = {"input": input}
        assert_close(evaluate(layer, arguments), evaluate(twin, for_twin(arguments)))
        with torch.no_grad():
            for parameter in (*layer.parameters(), *twin.parameters()):
                parameter.mul_(-0.5)


@every_cell
@pytest.mark.filterwarnings("error")
def test_weight_may_move_to_other_memory_with_no_warning(device, cell):
    layer = make(cell, device)
    arguments = random_arguments(layer)
    wanted, elsewhere = evaluate(layer, arguments), layer.weight_hh_l0.detach().clone()
    with torch.no_grad():
        layer.weight_hh_l0.set_(elsewhere)
    assert_same(evaluate(layer, arguments), wanted)
    assert layer.weight_hh_l0.data_ptr() == elsewhere.data_ptr()


@every_cell
def test_layer_built_on_meta_runs_with_borrowed_or_assigned_weights(device, cell):
    layer = make(cell, device)
    empty = getattr(rnn, cell)(INPUTS, HIDDEN, device="meta", precision="ieee")
    input = random(layer, 4, 3, INPUTS)
    assert_same(torch.func.functional_call(empty, layer.state_dict(), input), layer(input))
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert_same(empty(input), layer(input))


@every_cell
def test_packed_sequences_of_one_step_each_give_torchs_results(device, cell):
    layer = make(cell, device, **DEEP)
    rows = random(layer, 3, 1, INPUTS)
    assert_close(layer(pack_sequence(rows)), twin_of(layer)(pack_sequence(for_twin(rows))))


@every_cell
@pytest.mark.parametrize("options", [{}, {"batch_first": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8], ids=str)
def test_resets_may_be_numbers(device, cell, options, dtype):
    layer = make(cell, device, **options)
    arguments = random_arguments(layer)
    input, resets = arguments["input"], arguments["resets"]
    assert resets.any()
    assert_same(layer(input, resets=2 * resets.to(dtype)), layer(input, resets=resets))
