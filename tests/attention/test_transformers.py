"""Small random models of transformers, against their own eager attention."""

import collections
import copy
import math
import re
from unittest import mock

import pytest
import torch
from dropout_reference import next_mask
from operator_rules import compiled_whole, torch_must_not_synchronise
from reference import default_dtype
from torch._dynamo.utils import counters

from torchkeel import _native
from torchkeel.attention import _dispatch, create_block_mask, flex_attention, mods
from torchkeel.testing.tolerance import BASELINE_FACTOR, ULPS, rms

transformers = pytest.importorskip("transformers")

from torchkeel.integrations import _transformers_mask as masks  # noqa: E402
from torchkeel.integrations import _transformers_packing as packing  # noqa: E402
from torchkeel.integrations import _transformers_paging as paging  # noqa: E402
from torchkeel.integrations import transformers as integration  # noqa: E402

integration.register()

VOCABULARY, LENGTH, WINDOW = 64, 150, 20  # The length crosses the edge of a tile.
KINDS = {
    "llama": {},
    "gemma2": {
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 8,
    },
    # Every token takes every expert, so that no rounding can change the choice.
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def small_model(kind, device, **options):
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        # Each head has one sink, and the baseline's largest error among a few of those is luck.
        num_attention_heads=16 if kind == "gpt_oss" else 4,
        num_key_value_heads=2,
        head_dim=16,
        initializer_range=0.1,  # With the usual 0.02 every softmax would be nearly flat.
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
        **KINDS.get(kind, {}),
    )
    config.update(options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="torchkeel", experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.uniform_(1, 4)
    return model.to(device, default_dtype(device)).eval()


def base_model(config, attention, device):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=attention)
    return model.to(device, default_dtype(device)).eval()


def assert_matches_eager(results, model, run):
    """Against float64, the error may be twice eager attention's in the same dtype, plus ulps."""
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    baseline = run(eager)
    # The models ask for a float32 softmax, in which float64's mask value would overflow.
    with mock.patch("torch.nn.functional.softmax", lambda x, dim, dtype=None: x.softmax(dim)):
        exact = run(eager.double())
    assert results.keys() == exact.keys()
    for name, wanted in exact.items():
        ulp = torch.finfo(model.dtype).eps * rms(wanted)
        tolerance = BASELINE_FACTOR * (baseline[name] - wanted).abs().max() + ULPS * ulp
        assert tolerance < wanted.abs().max() / 2, f"zeros would nearly pass for {name}"
        assert (results[name] - wanted).abs().max() <= tolerance, name


def logits_and_gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(logits, parameters, weights.bfloat16().to(logits))
    # A baseline's error in one or two numbers is luck. So the layers' gradients are pooled by
    # kind, and a bias's with its weight's.
    pools = collections.defaultdict(list)
    for name, gradient in zip(names, gradients, strict=True):
        pools[re.sub(r"\.(\d+|weight|bias)\b", "", name)].append(gradient.flatten())
    return {"logits": logits.detach(), **{name: torch.cat(pool) for name, pool in pools.items()}}


def random_tokens(device, batch=3, length=LENGTH):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(1, VOCABULARY, (batch, length), generator=generator).to(device)


def padding_mask(device, side, length=LENGTH):
    lengths = torch.tensor([[length], [length - 7], [5]], device=device)
    is_token = torch.arange(length, device=device) < lengths
    return {"none": torch.ones_like(is_token), "right": is_token, "left": is_token.flip(1)}[side]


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

    with mock.patch.object(masks, "attend_directly", wraps=masks.attend_directly) as spy:
        results = run(model.to(device, dtype).train())
    assert [(x.args[2][0].size(3), x.args[2][2].size(3)) for x in spy.call_args_list] == head_dims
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


def test_a_graph_with_more_sequences_than_places_parts_the_longest(device):
    lengths = [1] * 200 + [30, 20] + [1, 2] * 50
    states = torch.randn(1, 1, sum(lengths), 16).to(device)
    run = packed_attention(packing_marks(lengths, "position_ids", device)["position_ids"])
    compiled = compiled_whole(run, "eager")
    torch.testing.assert_close(compiled(states), run(states))
    assert_nan_stays_in(slice(200, 230), compiled, states)


def test_packed_rows_of_other_lengths_compile_nothing_more():
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(packing.cuts_of, backend="eager", fullgraph=True, dynamic=True)
    for length in (300, 1001):
        cu_seq, _ = compiled(torch.arange(length)[None] // 200)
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


@pytest.mark.parametrize(
    ("kind", "is_padded"), [("llama", False), ("llama", True), ("gemma2", True), ("gpt_oss", False)]
)
def test_continuous_batching_gives_the_probabilities_of_eager_attention(device, kind, is_padded):
    tokens = random_tokens("cpu")
    # Two share pages, one needs several steps, and the last waits for a place.
    prompts = [tokens[0, :40], tokens[0, :37], tokens[1], tokens[2, :1], tokens[2, :15]]
    sizes = {"max_batch_tokens": 64, "max_requests_per_batch": 4, "num_blocks": 128}
    page = (
        "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    )
    if is_padded and device == "cpu":  # As CUDA graphs have it.
        sizes["decode_compile_config"] = transformers.CompileConfig(backend="eager", mode=None)
    batching = transformers.ContinuousBatchingConfig(
        **sizes, **{page: 16}, return_logprobs=True, use_cuda_graph=None if is_padded else False
    )
    generation = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    model = small_model(kind, device)
    with (
        mock.patch.object(paging, "varlen_attn", wraps=paging.varlen_attn) as spy,
        mock.patch("torch.compile", lambda function, **options: function),
    ):
        outputs = model.generate_batch([x.tolist() for x in prompts], generation, batching).values()
    assert [len(output.generated_tokens) for output in outputs] == [5] * 5
    assert any(x.kwargs["block_table"] is not None for x in spy.call_args_list) == (kind == "llama")

    @torch.no_grad()
    def run(model):
        found = []
        for output in outputs:
            text = torch.tensor(output.prompt_ids + output.generated_tokens, device=device)
            chances = model(text[None]).logits[0, -6:-1].double().log_softmax(1)
            found += [chances.gather(1, text[-5:, None])[:, 0]]
        return {"logprobs": torch.stack(found)}

    results = {"logprobs": torch.tensor([output.logprobs for output in outputs], device=device)}
    assert_matches_eager(results, model, run)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("side", ["none", "left"])
def test_a_step_of_generation_traces_once_and_has_a_mask_only_for_padding(kind, side):
    model = small_model(kind, "cpu", **{"sliding_window": WINDOW} if kind == "mistral" else {})
    tokens, is_token = random_tokens("cpu", length=30), padding_mask("cpu", side, 30)
    with mock.patch.object(masks, "trace", wraps=masks.trace) as spy:
        model.generate(tokens, attention_mask=is_token, max_new_tokens=3)
    is_masked = [any(call.args[0]) for call in spy.call_args_list]
    assert is_masked == [True, side == "left", side == "left"]


def generate(model, prompt_length, steps, **options):
    """Checks each step's logits against one eager pass over the finished sequences."""
    device = model.device.type
    is_token = padding_mask(device, "left", prompt_length)
    generated = model.generate(
        random_tokens(device, length=prompt_length),
        attention_mask=is_token.long(),
        max_new_tokens=steps,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    is_token = torch.nn.functional.pad(is_token, (0, steps), value=True)
    positions = (is_token.cumsum(1) - 1).clamp(min=0)

    @torch.no_grad()
    def run(model):
        logits = model(generated.sequences, is_token.long(), positions).logits
        return {"logits": logits[:, prompt_length - 1 : -1]}

    assert_matches_eager({"logits": torch.stack(generated.logits, dim=1)}, model, run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", KINDS)
def test_generation_matches_eager_and_longer_texts_compile_nothing(
    device, kind, cache, monkeypatch
):
    programs = set()
    attend = _dispatch.attend_directly

    def recording(program, *arguments):
        programs.add(program)
        return attend(program, *arguments)

    for module in (_dispatch, masks):
        monkeypatch.setattr(module, "attend_directly", recording)
    model = small_model(kind, device)
    options = {"cache_implementation": cache, "disable_compile": True}
    generate(model, WINDOW - 3, steps=6, **options)  # It outgrows the window.
    generate(model, 130, steps=2, **options)  # Long caches have kernels of their own.
    before = set(programs), _native.jit_statistics()
    generate(model, 190, steps=4, **options)
    assert programs
    assert (programs, _native.jit_statistics()) == before


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
def test_prompt_can_be_fed_in_pieces(device, cache):
    tokens = random_tokens(device)
    model = small_model("gemma2", device).requires_grad_(False)
    sizes = {"max_cache_len": 200} if cache == "StaticCache" else {}
    state = getattr(transformers, cache)(config=model.config, **sizes)
    pieces = [model(x, past_key_values=state).logits for x in tokens.split([9, 40, 1, 100], dim=1)]
    results = {"logits": torch.cat(pieces, dim=1)}
    assert_matches_eager(results, model, lambda model: {"logits": model(tokens).logits})


def test_compiled_generation_needs_one_graph(device):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    config = transformers.CompileConfig(fullgraph=True, backend=counting, mode=None)
    config._compile_all_devices = True
    model = small_model("llama", device, num_hidden_layers=1)
    generate(model, 17, steps=5, cache_implementation="static", compile_config=config)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_generation_with_the_default_compile_runs_in_a_cuda_graph():
    """On a GPU, a static cache alone makes transformers use Inductor and CUDA graphs."""
    torch.compiler.reset()
    counters.clear()
    model = small_model("llama", "cuda", num_hidden_layers=1)
    with torch._inductor.config.patch(compile_threads=1):  # A pool takes longer to start.
        generate(model, 130, steps=6, cache_implementation="static")
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    assert counters["inductor"]["cudagraph_skips"] == 0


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


@pytest.mark.parametrize("is_causal", [False, True])
def test_layer_with_no_mask_says_whether_it_is_causal(is_causal):
    layer = torch.nn.Module()
    layer.is_causal = is_causal
    inputs = torch.randn(3, 2, 2, 9, 8, generator=torch.Generator().manual_seed(0))
    output, _ = transformers.AttentionInterface()["torchkeel"](layer, *inputs, None)
    wanted = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=is_causal)
    torch.testing.assert_close(output, wanted.transpose(1, 2))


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


def test_argument_that_would_change_the_result_is_not_ignored():
    with pytest.raises(NotImplementedError, match="LlamaAttention passes `indices`"):
        small_model("llama", "cpu")(random_tokens("cpu"), indices=torch.zeros(1))
