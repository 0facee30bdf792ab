"""Small layers, their torch.nn twins, and arguments for both."""

import nests
import pytest
import torch
from nests import each
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

from torchkeel import rnn

INPUTS, HIDDEN = 6, 10
DEEP = {"num_layers": 2, "bidirectional": True}

every_cell = pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])


def make(cell, device="cpu", **options):
    torch.manual_seed(0)
    return getattr(rnn, cell)(INPUTS, HIDDEN, **{"precision": "ieee", **options}).to(device)


def twin_of(layer):
    """torch.nn's layer with the same weights, in float64 on the CPU."""
    names = ["num_layers", "bias", "batch_first", "dropout", "bidirectional"]
    options = {name: getattr(layer, name) for name in names + ["proj_size"] * (layer.proj_size > 0)}
    if isinstance(layer, rnn.RNN):
        options["nonlinearity"] = layer.nonlinearity
    twin = getattr(torch.nn, type(layer).__name__)(INPUTS, HIDDEN, **options, dtype=torch.float64)
    twin.load_state_dict(layer.state_dict())
    return twin


def random(layer, *shape):
    return torch.randn(shape).to(layer.weight_ih_l0).requires_grad_()


def count_of(layer):
    return layer.num_layers * (1 + layer.bidirectional)


def random_state(layer, *leading):
    hidden = random(layer, *leading, layer.proj_size or HIDDEN)
    return (hidden, random(layer, *leading, HIDDEN)) if layer.mode == "LSTM" else hidden


def random_arguments(layer, steps=4, batch=3):
    """Every tensor that a time-major layer takes, by name."""
    return {
        "input": random(layer, steps, batch, INPUTS),
        "hx": random_state(layer, count_of(layer), batch),
        "resets": (torch.rand(steps, batch) < 0.3).to(layer.weight_ih_l0.device),
        "reset_states": random_state(layer, steps, batch, count_of(layer)),
    }


def remade(function, tree):
    """New leaves, which require grad where the old ones do."""
    return each(lambda x: function(x.detach()).requires_grad_(x.requires_grad), tree)


def for_twin(tree):
    return remade(lambda x: x.to("cpu", torch.float64), tree)


def tensors_of(tree):
    leaves = tree_leaves(tree, is_leaf=lambda node: isinstance(node, PackedSequence))
    leaves = [leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves]
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def with_gradients(results, layer, arguments):
    """The results, then the gradients of a loss in which each element has its own slope."""
    results = tensors_of(results)
    sources = [x for x in (*tensors_of(arguments), *layer.parameters()) if x.requires_grad]
    loss = sum(result.sin().sum() for result in results)
    return [*results, *torch.autograd.grad(loss, sources, materialize_grads=True)]


def evaluate(layer, arguments, run=None):
    return with_gradients((layer if run is None else run)(**arguments), layer, arguments)


def assert_close(results, wanted):
    """To float32's default tolerance, whatever the dtype and device of `wanted`."""
    for result, other in zip(tensors_of(results), tensors_of(wanted), strict=True):
        torch.testing.assert_close(result, other.to(result))


def assert_same(results, wanted):
    nests.assert_same(tensors_of(results), tensors_of(wanted))
