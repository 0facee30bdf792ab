"""Tiny, randomly initialised models of transformers. Nothing is downloaded."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from tiny_models import (
    assert_rounds_to,
    keep_top_two,
    pretrained_model,
    snapshot,
    sparse_names,
    token_batches,
)

from torchkeel.sparse import load_, save, sparsify_

transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "sparse" / "prune_language_model.py"


@pytest.mark.parametrize(("kind", "layers"), [("gpt2", 8), ("llama", 14)])
def test_pruned_model_generates_the_same_after_saving_and_loading(device, tmp_path, kind, layers):
    batches = token_batches(device)
    model = sparsify_(pretrained_model(kind).to(device), "sparsegpt", batches)
    assert len(sparse_names(model)) == layers
    assert type(model.lm_head) is torch.nn.Linear
    assert model.config.use_cache
    save(model, tmp_path)
    loaded = load_(pretrained_model(kind, seed=1).to(device), tmp_path)
    assert snapshot(loaded) == snapshot(model)
    generated = [each.generate(batches[0], max_new_tokens=3) for each in (model, loaded)]
    assert torch.equal(*generated)


@pytest.mark.parametrize("keywords", [{}, {"use_cache": True}])
def test_calibration_fills_no_key_value_cache(keywords):
    def is_cache(value):
        return isinstance(value, transformers.Cache)

    model, caches = pretrained_model("llama"), []
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: caches.append(any(map(is_cache, kwargs.values()))), with_kwargs=True
    )
    sparsify_(model, "wanda", [{"input_ids": token_batches("cpu")[0], **keywords}])
    model(token_batches("cpu")[0])
    assert caches == [False, False, False, True]


def test_output_head_of_a_wrapped_model_stays_dense():
    (model,) = sparsify_(torch.nn.ModuleList([pretrained_model("llama")]), "magnitude")
    assert type(model.lm_head) is torch.nn.Linear


def test_head_of_a_classifier_stays_dense():
    model = pretrained_model("llama", auto="AutoModelForSequenceClassification")
    assert type(sparsify_(model, "magnitude").score) is torch.nn.Linear


def test_conv1d_is_pruned_along_its_inputs_and_loads_from_a_dense_file(tmp_path):
    dense = pretrained_model("gpt2")
    sparse = sparsify_(copy.deepcopy(dense), "magnitude")
    for name in sparse_names(sparse):
        weight = dense.get_submodule(name).weight.data.T
        weight.copy_(keep_top_two(weight, weight.abs()))
        assert_rounds_to(sparse.get_submodule(name), weight)
    dense.save_pretrained(tmp_path, max_shard_size="50KB")
    loaded = load_(pretrained_model("gpt2", seed=1), tmp_path)
    (tokens,) = token_batches("cpu", 1)
    assert torch.equal(loaded(tokens).logits, sparse(tokens).logits)


def test_example_reports_each_method_and_reloads_the_last(tmp_path, capsys):
    from tokenizers import Tokenizer, models

    letters = {letter: index for index, letter in enumerate(" abcdefghijklmnopqrstuvwxyz")}
    tokenizer = Tokenizer(models.BPE(letters, merges=[]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    pretrained_model("llama").save_pretrained(tmp_path)
    options = ["--length=16", "--calibration=2", "--evaluation=1", "--device=cpu"]
    runpy.run_path(str(EXAMPLE))["main"]([f"--model={tmp_path}", *options])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[:5]]
    assert [row[0] for row in rows] == ["dense", "magnitude", "wanda", "sparsegpt", "reloaded"]
    assert rows[4][1:5] == rows[3][1:5]
