"""Ways in which users copy an object."""

import io
import pickle

import torch


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def through_torch_save(value, weights_only=False):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
