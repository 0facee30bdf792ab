"""Packed sequences in transformers' models, against the same sequences one at a time."""

import math
from unittest import mock

import pytest
import torch
from operator_rules import compiled_whole, torch_must_not_synchronise
from reference import default_dtype
from torch._dynamo.utils import counters
from transformers_models import (
    KINDS,
    VOCABULARY,
    WINDOW,
    assert_matches_eager,
    logits_and_gradients,
    random_tokens,
    small_model,
)

from torchkeel.attention import create_block_mask, flex_attention, mods

transformers = pytest.importorskip("transformers")

from torchkeel.integrations import _transformers_packing as packing  # noqa: E402
from torchkeel.integrations import transformers as integration  # noqa: E402


def packing_marks(lengths, marked_by, device, batch=1):
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])
    marks = {"position_ids": positions.view(batch, -1)}
    if marked_by != "cu_seq_lens":  # transformers reads the positions only if there is no cache.
        marks["use_cache"] = False
    if marked_by != "position_ids":
        marks["cu_seq_lens_q"] = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    return marks


def assert_packs_as_separate(model, lengths, marked_by, batch=1, forward=None):
    tokens = random_tokens(model.device, batch, sum(lengths) // batch)

    def run_separately(model):
        logits = [model(sequence).logits for sequence in tokens.view(1, -1).split(lengths, dim=1)]
        return logits_and_gradients(model, torch.cat(logits, dim=1).view(batch, -1, VOCABULARY))

    marks = packing_marks(lengths, marked_by, model.device, batch)
    logits = (model if forward is None else forward)(tokens, **marks).logits
    assert_matches_eager(logits_and_gradients(model, logits), model, run_separately)


@pytest.fixture
def varlen_calls():
    with mock.patch.object(integration, "varlen_attn", wraps=integration.varlen_attn) as spy:
        yield spy.call_args_list


@pytest.mark.parametrize(
    ("kind", "marked_by"),
    # In transformers 5.17, GPT-OSS makes its masks without the positions.
    [("llama", "position_ids"), ("gemma2", "position_ids"), *[(k, "cu_seq_lens") for k in KINDS]],
)
def test_packed_sequences_match_separate_ones(device, kind, marked_by, varlen_calls):
    assert_packs_as_separate(small_model(kind, device).train(), [100, 1, 49], marked_by)
    windows = [(-1 if kind == "llama" else WINDOW - 1, 0), (-1, 0)]
    assert [call.kwargs["window_size"] for call in varlen_calls] == windows
    assert not any("mask_mod" in call.kwargs for call in varlen_calls)


@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens", "both"])
def test_several_rows_may_be_packed(device, marked_by):
    assert_packs_as_separate(small_model("gemma2", device), [30, 10, 1, 39], marked_by, batch=2)


def test_packed_sequences_obey_a_mask_and_a_bias_in_their_rows_positions(device):
    attend = transformers.AttentionInterface()["torchkeel"]
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 2, 2, 40, 16, generator=generator).to(device)
    bias = torch.randn(1, 2, 40, 40, generator=generator).to(device)
    keep = (torch.rand(2, 1, 40, 40, generator=generator) < 0.7).to(device)
    # The second sequence is cut by the end of its row, and the last has no boundary after it.
    cu_seq = torch.tensor([0, 25, 47, 70], device=device)
    ids = torch.bucketize(torch.arange(80, device=device), cu_seq, right=True).view(2, 1, 40)
    layer = torch.nn.Module()
    output, _ = attend(layer, *inputs, keep, position_bias=bias, cu_seq_lens_q=cu_seq)
    keep = keep & (ids[..., None] == ids[:, :, None])
    wanted, _ = attend(layer, *inputs, keep, position_bias=bias)
    torch.testing.assert_close(output, wanted)


def test_a_models_own_sequence_ids_need_not_be_runs():
    """As those of the chains of a protein in ESM C."""
    masking, states = transformers.masking_utils, torch.randn(1, 1, 4, 8)
    ids = torch.tensor([[0, 1, 0, 1]])
    config, overlay = small_model("llama", "cpu").config, masking.packed_sequence_mask_function(ids)
    mask = masking.create_bidirectional_mask(config, states[0], None, and_mask_function=overlay)
    attend = transformers.AttentionInterface()["torchkeel"]
    output, _ = attend(torch.nn.Module(), states, states, states, mask)
    wanted, _ = attend(torch.nn.Module(), states, states, states, ids == ids.T)
    torch.testing.assert_close(output, wanted)


def test_a_packed_batch_compiles_as_one_graph(device):
    model = small_model("llama", device, num_hidden_layers=1).train()
    compiled = compiled_whole(model, "eager")
    assert_packs_as_separate(model, [20, 1, 9], "position_ids", forward=compiled)


def packed_attention(positions, **options):
    config = small_model("llama", "cpu", num_hidden_layers=0).config
    attend = transformers.AttentionInterface()["torchkeel"]
    layer = torch.nn.Module()

    def run(states):
        mask = transformers.masking_utils.create_causal_mask(
            config, states[:, 0], None, None, position_ids=positions, **options
        )
        return attend(layer, states, states, states, mask)[0]

    return run


def assert_nan_stays_in(tokens, run, states):
    def results(states):
        output = run(states.requires_grad_())
        return output.transpose(1, 2), *torch.autograd.grad(output, states, output.detach())

    is_spoilt = torch.zeros_like(states, dtype=torch.bool)
    is_spoilt[0, :, tokens] = True
    spoilt = results(states.masked_fill(is_spoilt, math.nan))
    for actual, clean in zip(spoilt, results(states), strict=True):
        assert torch.equal(actual.isnan(), is_spoilt)
        torch.testing.assert_close(actual[~is_spoilt], clean[~is_spoilt])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("overlay", [None, "and_mask_function", "or_mask_function"])
def test_nan_stays_in_a_sequence_that_only_positions_mark(device, overlay, compiled):
    states = torch.randn(2, 2, 40, 16).to(device)
    positions = packing_marks([9, 21, 10, 1, 39], "position_ids", device, 2)["position_ids"]
    options = {overlay: lambda b, h, q, k: (q - k) % 3 == 0} if overlay else {}
    run = packed_attention(positions, **options)
    assert_nan_stays_in(slice(9, 30), compiled_whole(run, "aot_eager") if compiled else run, states)


@pytest.mark.parametrize("spoilt", [slice(7, 8), slice(200, 230), slice(398, 400)])
def test_a_graph_parts_any_number_of_sequences(device, spoilt):
    lengths = [1] * 200 + [30, 20] + [1, 2] * 50
    states = torch.randn(1, 1, sum(lengths), 16).to(device)
    run = packed_attention(packing_marks(lengths, "position_ids", device)["position_ids"])
    compiled = compiled_whole(run, "eager")
    torch.testing.assert_close(compiled(states), run(states))
    assert_nan_stays_in(spoilt, compiled, states)


def test_packed_rows_of_other_lengths_compile_nothing_more():
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(packing.cuts_of, backend="eager", fullgraph=True, dynamic=True)
    for length in (300, 1001):
        cu_seq, _ = compiled(torch.arange(length)[None] // 200, True)
        assert cu_seq.unique().tolist() == [*range(0, length, 200), length]
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.gpu
def test_a_cuda_graph_parts_the_sequences_that_it_is_replayed_with():
    states = torch.randn(1, 2, 40, 16, device="cuda", dtype=torch.bfloat16)
    positions = torch.arange(40, device="cuda")[None]
    run, graph = packed_attention(positions), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run(states)
    positions %= 25
    states[:, :, 25:] = math.nan
    graph.replay()
    torch.testing.assert_close(output[:, :25], run(states)[:, :25])


def test_packed_sequences_obey_a_block_masks_states_and_keep_their_nan(device):
    attend, layer = transformers.AttentionInterface()["torchkeel"], torch.nn.Module()
    states, cu_seq = torch.randn(1, 2, 40, 16).to(device), torch.tensor([0, 9, 30, 40])
    blocks = create_block_mask(mods.causal(), None, None, 40, 40, device, 8)
    blocks.states[..., 2, :4] = torch.tensor([1, 0, 2, 2])  # Not what the function implies.

    def run(states):
        return attend(layer, states, states, states, blocks, cu_seq_lens_q=cu_seq)[0]

    documents = mods.packed_documents(cu_seq.to(device), 40)
    wanted = flex_attention(states, states, states, None, blocks, mask_mod=documents)
    torch.testing.assert_close(run(states), wanted.transpose(1, 2))
    assert_nan_stays_in(slice(9, 30), run, states)


def test_keys_may_have_boundaries_of_their_own():
    attend, states = transformers.AttentionInterface()["torchkeel"], torch.randn(1, 1, 9, 8)
    marks = {"cu_seq_lens_q": torch.tensor([0, 3, 9]), "cu_seq_lens_k": torch.tensor([0, 5, 9])}
    keep = (torch.arange(9)[:, None] + torch.arange(9)) % 3 > 0
    output, _ = attend(torch.nn.Module(), states, states, states, keep, **marks)
    keep &= (torch.arange(9)[:, None] < 3) == (torch.arange(9) < 5)
    torch.testing.assert_close(output, attend(torch.nn.Module(), states, states, states, keep)[0])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens"])
def test_a_packed_layer_does_not_wait_for_the_gpu(marked_by):
    attend = transformers.AttentionInterface()["torchkeel"]
    inputs = torch.ones(3, 2, 2, 40, 16, dtype=torch.bfloat16, device="cuda")
    marks = packing_marks([30, 10, 1, 39], marked_by, "cuda", batch=2)
    config = small_model("llama", "cpu").config
    positions = marks["position_ids"] if marked_by == "position_ids" else None
    mask = transformers.masking_utils.create_causal_mask(
        config, inputs[0, :, 0], None, None, position_ids=positions
    )
    with torch_must_not_synchronise():
        attend(torch.nn.Module(), *inputs, mask, **marks)


def test_the_texts_boundaries_do_not_reach_the_vision_tower(device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.1, "vocab_size": VOCABULARY}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 2} | sizes,
        text_config={"model_type": "llama"} | sizes,
        image_token_index=0,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="torchkeel"
    ).to(device, default_dtype(device))
    images = torch.randn(2, 3, 8, 8).to(device)
    # The tower has as many tokens as the text, 34, so that no count can tell the two apart.
    lengths, tokens = [18, 16], random_tokens(device, batch=1, length=34)
    tokens[:, 2:] = 0

    @torch.no_grad()
    def run_separately(model):
        samples = zip(tokens.split(lengths, dim=1), images.to(model.dtype).split(1), strict=True)
        return {"logits": torch.cat([model(*sample).logits for sample in samples], dim=1)}

    marks = packing_marks(lengths, "cu_seq_lens", device)
    logits = model(tokens, images.to(model.dtype), **marks).logits
    assert_matches_eager({"logits": logits}, model, run_separately)


def test_whispers_decoder_alone_is_no_tower():
    sizes = {"d_model": 32, "decoder_attention_heads": 2, "decoder_layers": 1, "init_std": 0.1}
    config = transformers.WhisperConfig(**sizes, vocab_size=VOCABULARY, pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="torchkeel")
    tokens, marks = random_tokens("cpu", 1, 12), packing_marks([5, 7], "cu_seq_lens", "cpu")
    wanted = [model.eval()(sequence).logits for sequence in tokens.split([5, 7], dim=1)]
    torch.testing.assert_close(model(tokens, **marks).logits, torch.cat(wanted, dim=1))


def test_a_tower_that_packs_its_own_images_is_obeyed():
    class Layer(torch.nn.Module):
        config, is_causal = transformers.CLIPVisionConfig(), False

        def forward(self, states, cu_seqlens):
            attend = transformers.AttentionInterface()["torchkeel"]
            return attend(self, states, states, states, None, cu_seq_lens_q=cu_seqlens)[0]

    states = torch.randn(1, 1, 2, 8)
    torch.testing.assert_close(Layer()(states, torch.tensor([0, 1, 2])), states.transpose(1, 2))


def test_qwens_vision_tower_makes_one_call_for_all_its_windows(device, varlen_calls):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2}
    sizes |= {"depth": 2, "fullatt_block_indexes": [1], "patch_size": 2, "window_size": 8}
    config = transformers.Qwen2_5_VLConfig(vision_config=sizes).vision_config
    config.initializer_range, config._attn_implementation = 0.2, "torchkeel"
    tower = transformers.models.qwen2_5_vl.modeling_qwen2_5_vl
    torch.manual_seed(0)
    model = tower.Qwen2_5_VisionTransformerPretrainedModel(config).to(device, default_dtype(device))
    grids, patches = torch.tensor([[1, 12, 8], [2, 6, 6]]).to(device), torch.randn(168, 24)

    def run(model):
        output = model(patches.to(device, model.dtype), grids)
        return logits_and_gradients(model, output.pooler_output)

    assert_matches_eager(run(model), model, run)
    assert [call.args[3].unique().numel() - 1 for call in varlen_calls] == [6 + 2 * 4, 3]
