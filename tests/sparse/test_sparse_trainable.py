"""Training under a fixed 2:4 pattern, and freezing afterwards."""

import copy

import pytest
import torch
from copies import through_pickle
from operands import pruned
from operator_rules import captured_after_warm_up, on_a_busy_side_stream
from tiny_models import language_model, pretrained_model, snapshot, sparse_model, token_batches
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchkeel.sparse import (
    SparseLinear,
    TrainableSparseLinear,
    load_,
    quantize_rows,
    save,
    sparsify_,
)
from torchkeel.sparse._trainable import kept_by

OPTIMISERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9, weight_decay=0.01),
    "adamw": lambda weights: torch.optim.AdamW(weights, 0.01),
    "adafactor": lambda weights: torch.optim.Adafactor(weights, 0.05),
    "muon": lambda weights: torch.optim.Muon(weights, 0.02),  # It moves the pruned weights too.
}


def trainable_layer(device, inputs=70, outputs=24, dtype=torch.float32, **options):
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(inputs, outputs, device=device, dtype=dtype))
    return sparsify_(dense, "magnitude", trainable=True, **options)[0]


def trainable_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, TrainableSparseLinear)]


def next_token_loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens)[:, :-1].mT, tokens[:, 1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weight_dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("inputs", [3, 70, 256])
def test_outputs_are_those_of_a_layer_that_was_frozen_at_once(device, dtype, weight_dtype, inputs):
    layer = trainable_layer(device, inputs, dtype=dtype, weight_dtype=weight_dtype)
    torch.manual_seed(0)
    dense = nn.Linear(inputs, 24, device=device, dtype=dtype)
    x = torch.randn(2, 5, inputs, device=device, dtype=dtype)
    expected = SparseLinear.from_dense(dense, weight_dtype=weight_dtype)(x)
    assert torch.equal(layer(x), expected)
    assert torch.equal(layer.freeze()(x), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_pruned_weights_may_hold_anything_and_kept_ones_may_be_zero(device, dtype, transposed):
    # A GPU reads a row twice if its threads cannot hold it.
    for shape in (70, 203), (65, 264), (3, 70000), (0, 8), (8, 0):
        generator = torch.Generator().manual_seed(0)
        weight = pruned(torch.randn(shape, generator=generator), generator).to(device, dtype)
        stored = nn.Parameter(weight.T.contiguous() if transposed else weight.clone())
        layer = TrainableSparseLinear(stored, transposed=transposed)
        weight[:, ::3] = 0
        kept = kept_by(layer.meta, *shape)
        (stored.T if transposed else stored).data.copy_(weight.where(kept, torch.nan))
        x = torch.randn(5, shape[1], generator=generator).to(device, dtype)
        assert torch.equal(layer(x), SparseLinear.from_quantized(*quantize_rows(weight))(x)), shape


@pytest.mark.parametrize("shape", [(70,), (0, 70), (2, 5, 70)], ids=str)
def test_gradients_are_those_of_the_masked_dense_product(device, shape):
    layer, x = trainable_layer(device), torch.randn(shape, device=device, requires_grad=True)
    inputs, grad = (x, layer.weight, layer.bias), torch.randn(*shape[:-1], 24, device=device)
    dense = nn.functional.linear(x, layer.weight * (layer.weight != 0), layer.bias)
    expected = torch.autograd.grad(dense, inputs, grad)
    torch.testing.assert_close(torch.autograd.grad(layer(x), inputs, grad), expected)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_optimisers_train_under_the_pattern_and_freezing_keeps_the_outputs(device, optimiser):
    model, (tokens, *batches) = language_model(device), token_batches(device)
    weights = [weight for weight in model.blocks.parameters() if weight.ndim == 2]
    optimizer = OPTIMISERS[optimiser](weights)  # Made first: the parameters stay the same objects.
    sparsify_(model, calibration=batches, trainable=True)
    zeros_before, first = [weight == 0 for weight in weights], next_token_loss(model, tokens)
    for _ in range(12):
        next_token_loss(model, tokens).backward()
        optimizer.step()
        model.zero_grad()
    assert next_token_loss(model, tokens) < 0.8 * first
    expected = model(tokens)
    sparsify_(model)
    assert torch.equal(model(tokens), expected)
    frozen = [layer for layer in model.modules() if isinstance(layer, SparseLinear)]
    for layer, zeros in zip(frozen, zeros_before, strict=True):
        assert not layer.dequantize()[zeros].any()


def test_freezing_leaves_alone_the_layers_that_were_left_dense():
    model = sparse_model("cpu", trainable=True, filter_fn=lambda _, name: name.endswith("up"))
    block = sparsify_(model, fast_accum=True).blocks[0]
    assert (type(block.up), type(block.down)) == (SparseLinear, nn.Linear)
    assert block.up.fast_accum


def test_frozen_model_becomes_trainable_with_its_weights_and_settings(device):
    model = sparse_model(device, weight_dtype=torch.float8_e5m2, fast_accum=True)
    before = copy.deepcopy(model.blocks[0].up)
    assert len(trainable_layers(sparsify_(model, trainable=True))) == 6
    after = sparsify_(model).blocks[0].up
    assert (after.values.dtype, after.fast_accum) == (torch.float8_e5m2, True)
    torch.testing.assert_close(after.dequantize(), before.dequantize())


def test_state_dict_and_pickle_carry_the_pattern():
    model, (tokens,) = sparse_model("cpu", trainable=True), token_batches("cpu", 1)
    other = sparse_model("cpu", seed=1, trainable=True)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(tokens), model(tokens))
    assert torch.equal(through_pickle(model)(tokens), model(tokens))


@pytest.mark.parametrize("mode", ["compile", "checkpoint", "autocast"])
def test_layer_trains_in_each_of_torchs_modes(device, mode):
    layer, x = trainable_layer(device), torch.randn(3, 5, 70, device=device).bfloat16()
    run = {
        "compile": torch.compile(layer, fullgraph=True, backend="aot_eager"),
        "checkpoint": lambda x: checkpoint(layer, x, use_reentrant=False),
        "autocast": torch.autocast(x.device.type, torch.bfloat16)(lambda x: layer(x.float())),
    }[mode]
    results = []
    for output in (run(x), layer(x)):
        results.append((output, torch.autograd.grad(output.square().sum(), layer.weight)))
    torch.testing.assert_close(*results)


def test_inference_mode_changes_nothing(device):
    layer, x = trainable_layer(device), torch.randn(5, 70, device=device)
    with torch.inference_mode():
        output = layer(x)
    assert torch.equal(output, layer(x))


@pytest.mark.gpu
def test_both_passes_run_on_the_current_stream_and_can_be_captured():
    def step(x):
        output = layer(x)
        return output.detach(), *torch.autograd.grad(output.square().sum(), layer.weight)

    layer, (stale, x) = trainable_layer("cuda"), torch.randn(2, 5, 70, device="cuda")
    graph, replayed = captured_after_warm_up(lambda: step(x))
    layer.weight.data.mul_(3)
    graph.replay()
    torch.testing.assert_close(replayed, step(x))
    torch.testing.assert_close(on_a_busy_side_stream(step, stale, x), replayed)


def test_state_dict_with_impossible_positions_is_refused():
    layer = trainable_layer("cpu")
    before, state = layer.meta.clone(), copy.deepcopy(layer.state_dict())
    state["meta"][0, 0] = 0x01
    with pytest.raises(RuntimeError, match="meta is damaged: its positions must ascend"):
        layer.load_state_dict(state)
    assert torch.equal(layer.meta, before)


def test_mistakes_are_refused_and_change_nothing(tmp_path):
    model = sparse_model("cpu", trainable=True)
    for call in (save, load_):
        with pytest.raises(ValueError, match=r"must be frozen, got the trainable 'blocks\.0\.up'"):
            call(model, tmp_path)
    hook = model.blocks[2].up.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"'blocks\.2\.up' must be a plain .* with no hooks"):
        sparsify_(model)
    hook.remove()
    model.blocks[2].down.weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match=r"blocks\.2\.down\.weight must be finite"):
        sparsify_(model)
    assert len(trainable_layers(model)) == 6


def test_layer_under_an_adapter_is_refused():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(pretrained_model("llama"), peft.LoraConfig())
    before = snapshot(model)
    with pytest.raises(ValueError, match="a trainable layer must have no adapter"):
        sparsify_(model, "magnitude", trainable=True)
    assert snapshot(model) == before


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_trainer_trains_and_resumes_and_its_checkpoint_freezes_to_the_same_model(tmp_path, kind):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    tokens = torch.cat(token_batches("cpu"))
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    options = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, learning_rate=0.01, **quiet
    )

    def trained(seed, **resume):
        model = sparsify_(pretrained_model(kind, seed), "magnitude", trainable=True)
        rows = [{"input_ids": row, "labels": row} for row in tokens]
        transformers.Trainer(model, options, train_dataset=rows).train(**resume)
        return model.eval()

    first = sparsify_(pretrained_model(kind), "magnitude")(tokens, labels=tokens).loss
    model = trained(0)
    expected = model(tokens, labels=tokens)
    assert expected.loss < first
    resumed = trained(1, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert torch.equal(resumed(tokens).logits, expected.logits)

    for layer in trainable_layers(model):
        layer.weight.data[layer.weight == 0] = 1  # As Muon may leave them.
    model.save_pretrained(tmp_path / "masters")
    loaded = type(model).from_pretrained(tmp_path / "masters")
    assert torch.equal(sparsify_(loaded)(tokens).logits, expected.logits)
