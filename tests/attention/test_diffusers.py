"""Small random models of diffusers, against their native attention."""

import copy
from unittest import mock

import pytest
import torch
from operator_rules import compiled_whole
from reference import default_dtype

from torchkeel.testing.tolerance import BASELINE_FACTOR, ULPS, rms

diffusers = pytest.importorskip("diffusers")

from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402

from torchkeel.integrations import diffusers as integration  # noqa: E402

pytestmark = pytest.mark.any_torch

integration.register()
integration.register()  # Twice does no harm.
SIZES = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2, "in_channels": 4}


@pytest.fixture(autouse=True)
def _restore_the_default_back_end():
    with diffusers.attention_backend("native"):  # Setting a model's also sets the default.
        yield


def flux():
    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    inputs = {
        "hidden_states": torch.randn(2, 140, 4),
        "encoder_hidden_states": torch.randn(2, 9, 8),
    }
    inputs |= {"pooled_projections": torch.randn(2, 8), "timestep": torch.ones(2)}
    inputs |= {"img_ids": torch.randint(9, (140, 3)), "txt_ids": torch.zeros(9, 3).long()}
    return diffusers.FluxTransformer2DModel(**SIZES, **sizes, num_single_layers=1), inputs


def qwen_image():
    """Its prompts are padded, which reaches attention as a mask."""
    sizes = {"joint_attention_dim": 8, "out_channels": 1, "axes_dims_rope": (4, 6, 6)}
    inputs = {"hidden_states": torch.randn(2, 16, 4), "encoder_hidden_states": torch.randn(2, 9, 8)}
    inputs["encoder_hidden_states_mask"] = torch.arange(9) < torch.tensor([[9], [2]])
    inputs |= {"timestep": torch.ones(2), "img_shapes": [(1, 4, 4)] * 2}
    return diffusers.QwenImageTransformer2DModel(**SIZES, **sizes), inputs


def output_and_gradient(model, inputs, backend):
    def placed(x):
        if not torch.is_tensor(x):
            return x
        return x.to(model.device, model.dtype if x.is_floating_point() else None, copy=True)

    inputs = {name: placed(x) for name, x in inputs.items()}
    states = inputs["hidden_states"].requires_grad_()
    model.set_attention_backend(backend)
    output = model(**inputs).sample
    return output, *torch.autograd.grad(output.square().sum(), states)


@pytest.mark.parametrize("make", [flux, qwen_image])
def test_outputs_and_gradients_match_native_attention(device, make):
    torch.manual_seed(0)
    model, inputs = make()
    model.to(device, default_dtype(device))
    attend = integration.scaled_dot_product_attention
    with mock.patch.object(integration, "scaled_dot_product_attention", wraps=attend) as spy:
        results = output_and_gradient(model, inputs, "torchkeel")
    assert spy.called
    baselines = output_and_gradient(model, inputs, "native")
    exacts = output_and_gradient(copy.deepcopy(model).double(), inputs, "native")
    for result, baseline, exact in zip(results, baselines, exacts, strict=True):
        ulp = torch.finfo(model.dtype).eps * rms(exact)
        tolerance = BASELINE_FACTOR * (baseline - exact).abs().max() + ULPS * ulp
        assert (result - exact).abs().max() <= tolerance


def test_a_mask_for_each_rows_keys_is_obeyed_also_in_one_graph():
    query, key = torch.randn(2, 2, 4, 8), torch.randn(2, 9, 2, 8)
    options = {"attn_mask": torch.rand(2, 9) < 0.7, "enable_gqa": True, "scale": 0.7}
    wanted = dispatch_attention_fn(query, key, key, **options)
    with diffusers.attention_backend("torchkeel"):
        for attend in (dispatch_attention_fn, compiled_whole(dispatch_attention_fn, "eager")):
            torch.testing.assert_close(attend(query, key, key, **options), wanted)


@pytest.mark.parametrize(
    "option", [{"parallel_config": 1}, {"attention_kwargs": {"return_lse": 1}}]
)
def test_what_it_cannot_do_is_not_ignored(option):
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(NotImplementedError, match='Use "native"'):
        dispatch_attention_fn(x, x, x, backend="torchkeel", **option)
