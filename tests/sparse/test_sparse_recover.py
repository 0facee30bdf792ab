"""`recover_` on tiny models, whose teachers have random weights."""

import copy
import itertools

import pytest
import torch
from tiny_models import language_model, pretrained_model, snapshot, sparse_model, token_batches
from torch import nn

from torchkeel.sparse import CheckpointError, _recover, _student, recover_, sparsify_

BRIEFLY = {"steps": 4, "distill_steps": 4}


@torch.no_grad()
def error(model, teacher, batch):
    outputs = (getattr(output, "logits", output) for output in (model(batch), teacher(batch)))
    return torch.dist(*(output.float() for output in outputs)).item()


def interrupt_at(monkeypatch, step):
    """Returns the counter of steps."""
    counter, descend = itertools.count(), _student.Student._descend

    def descend_or_stop(*arguments):
        if next(counter) == step:
            raise KeyboardInterrupt
        descend(*arguments)

    monkeypatch.setattr(_student.Student, "_descend", descend_or_stop)
    return counter


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("stage", ["blocks", "whole"])
def test_each_stage_brings_unseen_outputs_closer_under_the_same_pattern(device, stage, trainable):
    teacher, (unseen, *batches) = language_model(device), token_batches(device, 9)
    model = sparse_model(device, trainable=trainable)
    layer, dense, before = model.blocks[1].up, snapshot(teacher), error(model, teacher, unseen)
    weight = (lambda: layer.weight.detach()) if trainable else layer.dequantize
    pruned = weight() == 0
    steps = {"blocks": (32, 0), "whole": (0, 32)}[stage]
    options = {"steps": steps[0], "distill_steps": steps[1], "learning_rate": 0.1}
    assert recover_(model, teacher, iter(batches), **options) is model
    assert error(model, teacher, unseen) < 0.9 * before
    assert model.blocks[1].up is layer
    assert not weight()[pruned].any()
    assert snapshot(teacher) == dense
    assert all(weight.grad is None for weight in (*model.parameters(), *teacher.parameters()))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("gpt2", torch.float16), ("llama", torch.bfloat16)], ids=str
)
def test_language_model_learns_from_a_float32_teacher_on_the_cpu(device, kind, dtype):
    pytest.importorskip("transformers")
    teacher, batches = pretrained_model(kind), token_batches("cpu")
    model = sparsify_(copy.deepcopy(teacher).to(device, dtype), "magnitude").train()
    placed, tokens = copy.deepcopy(teacher).to(device), batches[0].to(device)
    before = error(copy.deepcopy(model).eval(), placed, tokens)
    with torch.inference_mode():
        recover_(model, teacher, [{"input_ids": tokens} for tokens in batches], steps=16)
    assert model.training
    assert model.config.use_cache
    assert error(model.eval(), placed, tokens) < 0.9 * before


def test_padding_is_not_learnt_from():
    pytest.importorskip("transformers")
    teacher, tokens = pretrained_model("llama"), token_batches("cpu")[0][:1]
    padded = {"input_ids": tokens, "attention_mask": (torch.arange(16) < 9)[None]}
    models = [sparsify_(copy.deepcopy(teacher), "magnitude") for _ in range(2)]
    for model, batch in zip(models, (padded, tokens[:, :9]), strict=True):
        recover_(model, teacher, [batch], **BRIEFLY)
    assert snapshot(models[0]) == snapshot(models[1])


def test_only_one_block_is_trained_at_a_time_when_memory_is_short(monkeypatch):
    copied, copy_of = [], _student._dense_copy
    monkeypatch.setattr(_student, "_dense_copy", lambda x: copied.append(x) or copy_of(x))
    monkeypatch.setattr(_recover, "_free_memory", lambda device: 1000)
    model = sparse_model("cpu")
    with pytest.warns(UserWarning, match="the whole model is not distilled"):
        recover_(model, language_model("cpu"), token_batches("cpu"), steps=2)
    assert copied == list(model.blocks)


@pytest.mark.parametrize("learning_rate", [1e3, 1e30])
def test_training_that_diverges_leaves_the_model_as_it_was(learning_rate):
    model, teacher = sparse_model("cpu"), language_model("cpu")
    before = snapshot(model)
    with pytest.warns(UserWarning, match="did not bring the model closer"):
        recover_(model, teacher, token_batches("cpu"), learning_rate=learning_rate, **BRIEFLY)
    assert snapshot(model) == before


@pytest.mark.parametrize(("step", "left"), [(6, 12), (14, 2)], ids=["block", "whole"])
@pytest.mark.parametrize("same_process", [False, True])
def test_interrupted_call_goes_on_to_the_same_result(
    device, monkeypatch, tmp_path, step, left, same_process
):
    teacher, batches, model = language_model(device), token_batches(device), sparse_model(device)
    expected = recover_(sparse_model(device), teacher, batches, **BRIEFLY)
    monkeypatch.setattr(_recover, "_SECONDS_BETWEEN_SAVES", 0)
    counter = interrupt_at(monkeypatch, step)
    with pytest.raises(KeyboardInterrupt):
        recover_(model, teacher, batches, checkpoint=tmp_path, **BRIEFLY)
    model = model if same_process else sparse_model(device)
    for _ in range(2):  # The second call finds everything done.
        recover_(model, teacher, batches, checkpoint=tmp_path, **BRIEFLY)
        assert snapshot(model) == snapshot(expected)
    assert next(counter) == step + 1 + left


def test_no_batch_is_run_again_once_the_blocks_are_fitted(tmp_path):
    teacher, batches, calls = language_model("cpu"), token_batches("cpu"), []
    options = {"steps": 4, "distill_steps": 0, "checkpoint": tmp_path}
    expected = recover_(sparse_model("cpu"), teacher, batches, **options)
    teacher.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    model = recover_(sparse_model("cpu"), teacher, batches, **options)
    assert snapshot(model) == snapshot(expected)
    assert not calls


@pytest.mark.parametrize(("count", "expected"), [(4, 32), (80, 40)])
def test_the_cpu_distils_for_half_a_pass_or_32_steps(monkeypatch, count, expected):
    monkeypatch.setattr(_recover._Recovery, "fit_blocks", lambda *_: None)
    counter = interrupt_at(monkeypatch, None)
    recover_(sparse_model("cpu"), language_model("cpu"), token_batches("cpu", count))
    assert next(counter) == expected


@pytest.mark.parametrize("other", ["model", "teacher", "batches", "settings", "damaged"])
def test_checkpoint_of_another_run_is_refused(tmp_path, other):
    def call(changed=None):
        model = sparse_model("cpu", seed=int(changed == "model"))
        teacher = language_model("cpu", seed=int(changed == "teacher"))
        batches, steps = (
            token_batches("cpu", 1 + (changed == "batches")),
            1 + (changed == "settings"),
        )
        recover_(model, teacher, batches, steps=steps, checkpoint=tmp_path)

    call()
    if other == "damaged":
        path = max(tmp_path.glob("block-*"), key=lambda path: path.stat().st_size)
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(CheckpointError, match=f"^recover_: .* {other}"):
        call(other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nn.Linear(4, 4)}, "model must have sparse layers"),
        ({"teacher": lambda: sparse_model("cpu")}, r"'blocks\.0\.up', got no such dense layer"),
        ({"teacher": lambda: language_model("cpu", width=8)}, r"\[48, 24\] .* got \[16, 8\]"),
        ({"teacher": None}, "teacher must be an nn.Module, got NoneType"),
        ({"batches": []}, "at least one batch"),
        ({"batches": torch.ones(2, 16)}, "an iterable of batches, such as a list, got Tensor"),
        ({"steps": -1}, "steps must be None or an int of 0 or more, got -1"),
        ({"learning_rate": 0}, "learning_rate must be positive, got 0"),
    ],
)
def test_wrong_arguments_are_explained(change, message):
    given = {"model": sparse_model("cpu"), "teacher": language_model("cpu")}
    given["batches"] = token_batches("cpu")
    given |= {name: x() if name == "teacher" and x else x for name, x in change.items()}
    with pytest.raises((TypeError, ValueError), match=f"^recover_: .*{message}"):
        recover_(**given)


@pytest.mark.parametrize("progress", [False, True])
def test_progress_of_both_stages_is_shown_on_a_terminal(monkeypatch, capsys, progress):
    model, teacher = sparse_model("cpu"), language_model("cpu")
    monkeypatch.setenv("FORCE_COLOR", "1")
    recover_(model, teacher, token_batches("cpu"), steps=2, progress=progress)
    shown = capsys.readouterr().err
    assert ("Fitting blocks" in shown, "Distilling" in shown) == (progress, progress)
