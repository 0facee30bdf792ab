"""Small random models of transformers, against their own eager attention."""

import copy
import math
from unittest import mock

import pytest
import torch
from dropout_reference import next_mask
from transformers_models import (
    KINDS,
    LENGTH,
    VOCABULARY,
    WINDOW,
    assert_matches_eager,
    base_model,
    logits_and_gradients,
    padding_mask,
    random_tokens,
    small_model,
)

from torchkeel.testing.tolerance import rms

transformers = pytest.importorskip("transformers")

from transformers.models.mllama import modeling_mllama  # noqa: E402

from torchkeel.integrations import _transformers_mask as masks  # noqa: E402


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients_match_eager_attention(device, kind, side):
    tokens, is_token = random_tokens(device), padding_mask(device, side)

    def run(model):
        mask = None if side == "none" else is_token.long()
        return logits_and_gradients(model, model(tokens, attention_mask=mask).logits[is_token])

    model = small_model(kind, device).train()
    assert_matches_eager(run(model), model, run)


def assert_trains_as_eager(config, device, dtype, head_dims):
    """`head_dims` are the layers' widths of queries and of values."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="torchkeel")
    for name, parameter in model.named_parameters():
        # Gemma 4 does not scale its scores. Its trained norms do, and ones would leave a softmax
        # with a single weight.
        if name.endswith(("self_attn.q_norm.weight", "self_attn.k_norm.weight")):
            parameter.data.fill_(parameter.numel() ** -0.25)
    tokens, is_token = random_tokens(device), padding_mask(device, "right")

    def run(model):
        return logits_and_gradients(model, model(tokens, is_token.long()).logits[is_token])

    with mock.patch.object(masks, "run_dense", wraps=masks.run_dense) as spy:
        results = run(model.to(device, dtype).train())
    assert [(x.args[2].size(3), x.args[4].size(3)) for x in spy.call_args_list] == head_dims
    assert_matches_eager(results, model, run)


SMALL = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 32}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gemma_4_with_its_real_heads_matches_eager_attention(device, dtype):
    config = transformers.Gemma4TextConfig(
        **SMALL,
        num_key_value_heads=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=WINDOW,
        # Norms of so few numbers would magnify one row's rounding, even between eager and SDPA.
        hidden_size_per_layer_input=0,
    )
    assert_trains_as_eager(config, device, dtype, [(256, 256), (512, 512)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_deepseek_v3_with_its_real_heads_matches_eager_attention(device, dtype):
    # Its first three layers have no experts, whose choice a rounding could change.
    config = transformers.DeepseekV3Config(
        **SMALL, num_key_value_heads=4, q_lora_rank=64, kv_lora_rank=64
    )
    assert_trains_as_eager(config, device, dtype, [(192, 128), (192, 128)])


def test_gradient_checkpointing_changes_nothing(device):
    tokens, is_token = random_tokens(device), padding_mask(device, "right")

    def run(model):
        return logits_and_gradients(model, model(tokens, is_token.long()).logits[is_token])

    model = small_model("gemma2", device).train()
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable()
    assert_matches_eager(run(checkpointed), model, run)


@pytest.mark.parametrize("form", ["bool", "additive"])
def test_four_dimensional_mask_is_obeyed(device, form):
    tokens = random_tokens(device)
    keep = torch.rand(3, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(3)) < 0.3
    keep = keep.to(device)

    def run(model, form="additive"):
        bias = torch.zeros_like(keep, dtype=model.dtype).masked_fill(~keep, -torch.inf)
        return logits_and_gradients(model, model(tokens, keep if form == "bool" else bias).logits)

    model = small_model("llama", device)
    assert_matches_eager(run(model, form), model, run)


def test_encoder_and_decoder_with_a_position_bias_match_eager_attention(device):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, **sizes)
    tokens, is_token = random_tokens(device), padding_mask(device, "right")

    def run(model):
        states = model(tokens, is_token.long(), tokens[:, :33]).last_hidden_state
        return logits_and_gradients(model, states)

    assert_matches_eager(
        run(base_model(config, "torchkeel", device)), base_model(config, "eager", device), run
    )


def test_attention_dropout_matches_eager_attention_with_the_same_mask(device):
    tokens = random_tokens(device)

    def drop(weights, p, training):
        return weights * next_mask(weights.shape, p, weights.device) / (1 - p)

    def run(model):
        torch.manual_seed(0)
        with mock.patch("torch.nn.functional.dropout", drop):
            return logits_and_gradients(model, model(tokens).logits)

    model = small_model("llama", device, attention_dropout=0.5).train()
    assert_matches_eager(run(model), model, run)


def test_attention_dropout_follows_the_seed_and_stops_in_evaluation(device):
    tokens = random_tokens(device)
    model = small_model("llama", device, attention_dropout=0.5).train()

    def run(model, seed=0):
        torch.manual_seed(seed)
        return logits_and_gradients(model, model(tokens).logits)

    first = run(model)["logits"]
    assert torch.equal(run(model)["logits"], first)
    assert not run(model, seed=1)["logits"].allclose(first, atol=0.1)
    assert_matches_eager(run(model.eval()), model, run)


@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.parametrize("is_causal", [False, True])
def test_layer_with_no_mask_says_whether_it_is_causal(is_causal, scale):
    layer = torch.nn.Module()
    layer.is_causal = is_causal
    inputs = torch.randn(3, 2, 2, 9, 8, generator=torch.Generator().manual_seed(0))
    output, _ = transformers.AttentionInterface()["torchkeel"](layer, *inputs, None, scaling=scale)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *inputs, is_causal=is_causal, scale=scale
    )
    torch.testing.assert_close(output, wanted.transpose(1, 2))


def test_layer_with_no_mask_that_does_not_say_is_not_causal():
    """Mllama's cross-attention is one."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = modeling_mllama.MllamaTextConfig(**sizes)
    layer = modeling_mllama.MllamaTextCrossAttention(config, layer_idx=0)
    text, image, outputs = torch.randn(1, 5, 16), torch.randn(1, 9, 16), []
    for config._attn_implementation in "torchkeel", "eager":
        outputs.append(layer(text, image)[0])
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("sequence_ids", [None, [0] * 4 + [1] * 5])
def test_the_last_queries_of_a_mask_keep_their_keys(device, sequence_ids):
    utilities = transformers.masking_utils
    function = utilities.sliding_window_causal_mask_function(4)
    if sequence_ids:
        ids = torch.tensor([sequence_ids] * 3, device=device)
        function = utilities.and_masks(function, utilities.packed_sequence_mask_function(ids))
    options = {"q_offset": 2, "attention_mask": padding_mask(device, "left", 9), "device": device}
    mask = masks.make_mask(3, 7, 9, mask_function=function, **options)
    query, key, value = torch.randn(3, 3, 2, 9, 8).to(device)
    attend = transformers.AttentionInterface()["torchkeel"]
    whole, _ = attend(torch.nn.Module(), query[:, :, 2:], key, value, mask)
    for count, scale in (1, None), (4, 8**-0.5):
        inputs = query[:, :, -count:], key, value, mask[:, :, -count:, :]
        torch.testing.assert_close(
            attend(torch.nn.Module(), *inputs, scaling=scale)[0], whole[:, -count:]
        )
    with pytest.raises(TypeError, match="uses its mask as a tensor"):
        mask[:, :, :3, :]


def test_a_padded_row_stays_zero_in_a_head_with_no_sink():
    attend = transformers.AttentionInterface()["torchkeel"]
    query, value = torch.zeros(1, 2, 2, 8), torch.ones(1, 2, 2, 8)
    keeps = torch.tensor([[False, False], [True, True]])
    sinks = torch.tensor([-math.inf, math.log(2)], requires_grad=True)
    output, _ = attend(torch.nn.Module(), query, query, value, keeps, s_aux=sinks)
    # By query and head. The second sink weighs as much as both keys.
    torch.testing.assert_close(output[0, :, :, 0], torch.tensor([[0, 0], [1, 0.5]]))
    output[..., 0].sum().backward()
    torch.testing.assert_close(sinks.grad, torch.tensor([0, -0.25]))


def test_model_that_would_drop_the_mask_is_refused():
    with pytest.raises(NotImplementedError, match="doge models need a mask that is a tensor"):
        small_model("doge", "cpu")(random_tokens("cpu"))


@pytest.mark.parametrize("kind", ["mpnet", "bloom", "gpt_neo"])
def test_model_that_uses_its_mask_as_a_tensor_says_what_to_load(kind):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    options = {"attention_types": [[["global", "local"], 1]]}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes, **options)
    model = transformers.AutoModel.from_config(config, attn_implementation="torchkeel")
    with pytest.raises((TypeError, AttributeError), match=r'Load it with .*"sdpa" or "eager"'):
        model(random_tokens("cpu", length=9), attention_mask=padding_mask("cpu", "right", 9).long())


def test_sam_runs_with_its_own_image_encoder_and_says_so(caplog):
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_dim": 16}
    vision |= {"image_size": 32, "global_attn_indexes": [0], "initializer_range": 0.1}
    config = transformers.SamConfig(
        vision_config=vision,
        prompt_encoder_config={"image_size": 32},
        mask_decoder_config={"mlp_dim": 16, "num_hidden_layers": 1},
    )
    image, point = torch.randn(1, 3, 32, 32), torch.full((1, 1, 1, 2), 9.0)

    found = [
        base_model(config, name, "cpu")(image, point).pred_masks for name in ("torchkeel", "eager")
    ]
    torch.testing.assert_close(*[x / rms(found[1]) for x in found])
    assert "SamVisionSdpaAttention computes attention itself" in caplog.text


def test_masks_that_t5gemma2_joins_match_eager_attention(device):
    text = SMALL | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 5}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 2}
    encoder = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    config = transformers.T5Gemma2Config(encoder=encoder, decoder=text)
    tokens, is_token = random_tokens(device, length=30), padding_mask(device, "right", 30)

    @torch.no_grad()
    def run(model):
        output = model(tokens, attention_mask=is_token.long(), decoder_input_ids=tokens[:, :13])
        return {"states": output.last_hidden_state}

    assert_matches_eager(
        run(base_model(config, "torchkeel", device)), base_model(config, "eager", device), run
    )


def test_mask_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"must broadcast to \(3, 4, 9, 9\), got .*\(3, 1, 8, 9\)"):
        small_model("llama", "cpu")(random_tokens("cpu", length=9), torch.zeros(3, 1, 8, 9))


def test_asking_for_the_weights_says_what_to_load():
    model, tokens = small_model("llama", "cpu"), random_tokens("cpu", length=9)
    assert model(tokens, output_attentions=False).attentions is None
    with pytest.raises(NotImplementedError, match=r'output_attentions=True needs .*"eager"'):
        model(tokens, output_attentions=True)


def test_argument_that_would_change_the_result_is_not_ignored():
    with pytest.raises(NotImplementedError, match="LlamaAttention passes `indices`"):
        small_model("llama", "cpu")(random_tokens("cpu"), indices=torch.zeros(1))
