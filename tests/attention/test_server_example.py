"""The example of examples/serving, against transformers' `generate`."""

import copy
import runpy
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from test_transformers_pretrained import GPT2, TEXTS, download  # noqa: E402
from transformers_models import random_tokens, small_model  # noqa: E402

pytestmark = pytest.mark.any_torch

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/serving/server.py"))
Server = EXAMPLE["Server"]


def greedy(model, prompt, count):
    model.set_attn_implementation("eager")
    tokens = torch.tensor([prompt], device=model.device)
    options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "pad_token_id": 0}
    return model.generate(tokens, max_new_tokens=count, **options)[0, len(prompt) :].tolist()


def serve_a_crowd(model):
    """More requests than there are slots or pages. Three share a prefix, and one comes late."""
    first, second, third = random_tokens("cpu").tolist()
    prompts = [first[:70], first[:50] + second[:9], second[:1], third, first[:48], second[:17]]
    server = Server(copy.deepcopy(model), slots=3, pages=18, step_tokens=24)
    requests = [server.submit(prompt, 3 + number) for number, prompt in enumerate(prompts[:-1])]
    for _ in range(4):
        server.step()
    requests.append(server.submit(prompts[-1], 20))
    while server.is_busy:
        server.step()
    assert requests[1].reused == 48
    assert bool(server.runner.graphs) == (model.device.type == "cuda")
    while server.evict():
        pass
    assert [cache.free_pages for cache in server.caches] == [18, 18]
    return requests


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_small_models_give_the_greedy_tokens_of_generate(device, kind):
    model = small_model(kind, device, initializer_range=0.3, tie_word_embeddings=False).float()
    model.generation_config.eos_token_id = 5
    for request in serve_a_crowd(model):
        assert request.output == greedy(model, request.prompt, request.max_new_tokens)


@pytest.mark.gpu
@torch.no_grad()
def test_in_bfloat16_each_token_is_the_best_but_for_rounding():
    model = small_model("llama", "cuda")
    requests = serve_a_crowd(model)
    model.set_attn_implementation("eager")
    for request in requests:
        tokens = torch.tensor([request.tokens], device="cuda")
        rounded, exact = (x(tokens).logits[0] for x in (model, copy.deepcopy(model).float()))
        logits = exact[len(request.prompt) - 1 : -1]
        chosen = logits.gather(1, tokens[:, len(request.prompt) :].T)[:, 0]
        # Each of two logits may be twice as wrong as eager attention's.
        assert (logits.amax(1) - chosen).max() <= 4 * (rounded - exact).abs().max()


def test_gpt2_gives_the_greedy_tokens_of_generate(capsys):
    folder = download(GPT2) or pytest.skip(f"{GPT2} needs the Hugging Face hub")
    prefix = TEXTS[0] + " the stern. "
    EXAMPLE["main"](
        [*TEXTS, f"--model={folder}", f"--prefix={prefix}", "--new-tokens=6", "--device=cpu"]
    )
    *answers, summary = capsys.readouterr().out.splitlines()

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text, answer in zip(TEXTS, answers, strict=True):
        wanted = tokenizer.decode(greedy(model, tokenizer.encode(prefix + text), 6))
        assert answer == f"{text!r} -> {wanted!r}"
    assert summary.endswith(", 16 tokens reused")


def test_a_long_prompt_does_not_stall_decoding():
    server = Server(small_model("llama", "cpu"), slots=2, step_tokens=16)
    long, short = server.submit([1] * 100, 1), server.submit([2], 9)
    assert [server.step() for _ in range(6)] == [[short]] * 6
    assert long.cached == 6 * 15


@pytest.mark.parametrize(("prompt", "count"), [([], 1), ([64], 1), ([1], 0), ([1] * 30, 4)])
def test_a_request_that_cannot_run_is_refused(prompt, count):
    server = Server(small_model("llama", "cpu"), pages=2)
    with pytest.raises(ValueError, match="must"):
        server.submit(prompt, count)
    assert not server.is_busy
