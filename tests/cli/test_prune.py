"""`torchkeel prune` on a tiny model with random weights. Nothing is downloaded."""

import math
import random
from unittest import mock

import pytest
import torch

from torchkeel import sparse

transformers = pytest.importorskip("transformers")

LETTERS = "$ abcdefghijklmnopqrstuvwxyz"
BRIEFLY = ["--tokens=128", "--length=8", "--steps=4"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models

    monkeypatch.chdir(tmp_path)
    letters = Tokenizer(models.BPE({x: index for index, x in enumerate(LETTERS)}, merges=[]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("dense")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(LETTERS), num_hidden_layers=1, bos_token_id=0, eos_token_id=0, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained("dense")
    (tmp_path / "text.txt").write_text("".join(random.Random(0).choices(LETTERS[1:], k=320)))
    return tmp_path


def test_saved_model_is_sparse_and_has_the_perplexity_that_was_printed(
    tables_and_json, folder, device
):
    options = "--text=text.txt", "--evaluate=text.txt", f"--device={torch.device(device).type}"
    out, report = tables_and_json("prune", "dense", "sparse", *BRIEFLY, *options)
    held_out, whole = report["perplexity"]
    assert (held_out["tokens"], whole["tokens"]) == (32, 128)
    assert all(f"{held_out[stage]:.2f}" in out for stage in ("dense", "pruned", "recovered"))
    assert report["bytes"]["sparse"] == (folder / "sparse/model.safetensors").stat().st_size
    assert report["bytes"]["sparse"] < 0.45 * report["bytes"]["dense"]
    assert not (folder / "sparse/unfinished").exists()

    model = transformers.AutoModelForCausalLM.from_pretrained("sparse").to(device)
    assert type(model.model.layers[0].mlp.up_proj) is sparse.SparseLinear
    assert model.dtype == torch.bfloat16
    tokenizer = transformers.AutoTokenizer.from_pretrained("sparse")
    tokens = torch.tensor(tokenizer((folder / "text.txt").read_text()).input_ids, device=device)
    end = tokens[-32:].view(4, 8)
    perplexity = math.exp(model(end, labels=end).loss.item())
    assert held_out["recovered"] == pytest.approx(perplexity, rel=2**-7)  # bfloat16's spacing.


def test_interrupted_run_goes_on_to_the_same_model(torchkeel, folder):
    command = "prune", "dense", *BRIEFLY, "--device=cpu"
    assert torchkeel(*command, "whole").status == 0
    with mock.patch.object(sparse._recover._Recovery, "distill", side_effect=KeyboardInterrupt):
        assert torchkeel(*command, "resumed").status == 130
    assert "unfinished run with another seed" in torchkeel(*command, "resumed", "--seed=1").err
    status, _, err = torchkeel(*command, "resumed")
    assert (status, "writing" in err, "Pruning" in err) == (0, False, False)
    whole, resumed = (sparse._archive.read(folder / name)[1] for name in ("whole", "resumed"))
    assert whole == resumed  # The metadata has each tensor's checksum.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dense dense", "OUT must be a new or empty folder, got dense"),
        ("dense text.txt", "OUT must be a new or empty folder, got text.txt"),
        ("./ out", "cannot load ./"),
        ("dense out --text missing.txt", "cannot read missing.txt"),
        ("dense out --text text.txt --length 200", "must have at least 400 tokens, got 320"),
        ("dense out --length 4096", "--length must be from 2 to 2048"),
        ("dense out --written 2", "must be a number from 0 to 1, got '2'"),
    ],
)
def test_wrong_arguments_are_explained_before_anything_is_written(
    torchkeel, folder, arguments, message
):
    status, out, err = torchkeel("prune", *arguments.split(), "--device=cpu")
    assert (status, out) == (2, "")
    assert message in err
    assert not (folder / "out").exists()
