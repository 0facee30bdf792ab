"""The arguments and results of `flex_attention` follow torch's conventions."""

import pytest
import torch
from example import Example
from torch.nn.attention import flex_attention as torch_flex

from torchkeel.attention import AuxOutput, AuxRequest, explain, flex_attention


@pytest.mark.parametrize("request_type", [AuxRequest, torch_flex.AuxRequest])
def test_return_aux_holds_what_was_asked_for(request_type):
    x = torch.randn(1, 2, 5, 8)
    output, aux = flex_attention(x, x, x, return_aux=request_type(lse=True))
    torch.testing.assert_close(aux, AuxOutput(lse=(x @ x.mT / 8**0.5).logsumexp(-1)))
    assert torch.equal(output, flex_attention(x, x, x, kernel_options={"BLOCK_M": 64}))
    assert flex_attention(x, x, x, return_aux=request_type())[1] == (None, None)


def test_the_lse_alone_is_differentiable():
    query, key = (torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(2))
    _, lse = flex_attention(query, key, key.detach(), scale=0.5, return_lse=True)
    wanted = torch.autograd.grad((query @ key.mT * 0.5).logsumexp(-1).sum(), (query, key))
    torch.testing.assert_close(torch.autograd.grad(lse.sum(), (query, key)), wanted)


def test_keys_and_values_broadcast_over_the_batch(device):
    example = Example(device)
    key, value = example.inputs[1:3]
    shared = example.inputs._replace(key=key[:1], value=value[:1])
    repeated = shared._replace(key=key[[0, 0]], value=value[[0, 0]])
    actual, wanted = example.run(inputs=shared), example.run(inputs=repeated)
    example.check(wanted, repeated)
    assert torch.equal(actual.output, wanted.output)
    torch.testing.assert_close(actual.grad_key, wanted.grad_key.sum(0, keepdim=True))
    torch.testing.assert_close(actual.grad_value, wanted.grad_value.sum(0, keepdim=True))


def test_a_capture_may_require_grad_when_no_gradient_reaches_it():
    x, bias = torch.randn(1, 1, 4, 8, requires_grad=True), torch.nn.Parameter(torch.randn(4))
    fixed = bias.detach()
    wanted = flex_attention(x, x, x, lambda s, b, h, q, k: s + fixed[k] * (fixed[q] > 0))
    actual = flex_attention(x, x, x, lambda s, b, h, q, k: s + bias[k].detach() * (bias[q] > 0))
    assert torch.equal(*[torch.autograd.grad(output.sum(), x)[0] for output in (actual, wanted)])
    with torch.no_grad():
        actual = flex_attention(x, x, x, lambda s, b, h, q, k: s + bias[k] * (bias[q] > 0))
    assert torch.equal(actual, wanted)


def test_explain_names_the_back_end_and_simplifies_the_program(device, request):
    inputs = Example(device).inputs[:3]
    plain = explain(*inputs, lambda score, b, h, q, k: score.tanh())
    padded = explain(*inputs, lambda score, b, h, q, k: torch.tanh(score * 1 + (q - q)))
    assert plain.backend.startswith(
        "cpu/" if device == "cpu" else request.getfixturevalue("gpu_backend")
    )
    assert "tanh" in plain.program
    assert padded == plain
    assert plain.backend in str(plain)
