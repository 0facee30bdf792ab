"""Tensors in nests of tuples, lists and dicts."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def each(function, nest):
    return tree_map_only(torch.Tensor, function, nest)


def moved(nest, device):
    return each(lambda tensor: tensor.to(device), nest)


def fill(targets, sources):
    with torch.no_grad():
        for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
            if torch.is_tensor(target):
                target.copy_(source)


def assert_same(results, wanted):
    torch.testing.assert_close(results, wanted, rtol=0, atol=0)
