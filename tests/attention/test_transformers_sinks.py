"""The sinks that a model of transformers passes to its attention function."""

import math

import pytest
import torch

transformers = pytest.importorskip("transformers")

from torchkeel.integrations.transformers import register  # noqa: E402


def test_a_padded_row_stays_zero_in_a_head_with_no_sink():
    register()
    attend = transformers.AttentionInterface()["torchkeel"]
    query, value = torch.zeros(1, 2, 2, 8), torch.ones(1, 2, 2, 8)
    keeps = torch.tensor([[False, False], [True, True]])
    sinks = torch.tensor([-math.inf, math.log(2)], requires_grad=True)
    output, _ = attend(torch.nn.Module(), query, query, value, keeps, s_aux=sinks)
    # By query and head. The second sink weighs as much as both keys.
    torch.testing.assert_close(output[0, :, :, 0], torch.tensor([[0, 0], [1, 0.5]]))
    output[..., 0].sum().backward()
    torch.testing.assert_close(sinks.grad, torch.tensor([0, -0.25]))
