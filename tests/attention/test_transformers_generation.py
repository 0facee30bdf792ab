"""Generation with transformers' caches and continuous batching, against eager attention."""

import functools
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from transformers_models import (
    KINDS,
    VOCABULARY,
    WINDOW,
    assert_matches_eager,
    padding_mask,
    random_tokens,
    small_model,
)

from torchkeel import _native
from torchkeel.attention import _dense, _dispatch

transformers = pytest.importorskip("transformers")

from torchkeel.integrations import _transformers_mask as masks  # noqa: E402
from torchkeel.integrations import _transformers_paging as paging  # noqa: E402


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

    def recording(attend, program, *arguments):
        programs.add(program)
        return attend(program, *arguments)

    for module, name in (_dispatch, "attend_directly"), (_dense, "run_dense"), (masks, "run_dense"):
        monkeypatch.setattr(module, name, functools.partial(recording, getattr(module, name)))
    model = small_model(kind, device)
    options = {"cache_implementation": cache, "disable_compile": True}
    generate(model, WINDOW - 3, steps=6, **options)  # It outgrows the window.
    generate(model, 130, steps=2, **options)  # Long caches have kernels of their own.
    before = set(programs), _native.jit_statistics()
    generate(model, 190, steps=4, **options)
    assert programs
    assert (programs, _native.jit_statistics()) == before


def test_gemma_4_generates_with_layers_that_share_keys(device):
    """Those layers take only the prompt's last query, and slice their masks."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 32}
    sizes |= {"num_attention_heads": 4, "head_dim": 16, "global_head_dim": 16}
    config = transformers.Gemma4TextConfig(
        **sizes,
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=WINDOW,
        hidden_size_per_layer_input=0,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="torchkeel")
    generate(model.to(device).eval(), 2 * WINDOW, steps=2)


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
