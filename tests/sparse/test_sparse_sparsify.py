"""`sparsify_`: the pruning methods, the replay of blocks, and what is left alone."""

import copy
import gc
import logging
import weakref

import pytest
import torch
from tiny_models import (
    assert_rounds_to,
    keep_top_two,
    language_model,
    snapshot,
    sparse_model,
    sparse_names,
    token_batches,
)
from torch import nn

from torchkeel.sparse import SparseLinear, sparsify_
from torchkeel.sparse._pruning import prune_sparsegpt

METHODS = ["magnitude", "wanda", "sparsegpt"]


def prune(model, method, batch, **options):
    return sparsify_(model, method, None if method == "magnitude" else [batch], **options)


def correlated_inputs(features, device):
    torch.manual_seed(0)
    mixing = torch.randn(features // 4, features)
    inputs = torch.randn(512, features // 4) @ mixing + torch.randn(512, features)
    return (inputs * torch.randn(features).exp()).to(device)


def plain_sparsegpt(weight, hessian):
    """Optimal brain surgery on one column after another, with a fresh inverse for each."""
    weight, size = weight.clone(), len(hessian)
    hessian = hessian + 0.01 * hessian.diagonal().mean() * torch.eye(size).to(hessian)
    inverse_rows = [torch.linalg.inv(hessian[i:, i:])[0] for i in range(size)]
    diagonal = torch.stack([row[0] for row in inverse_rows])
    for i, row in enumerate(inverse_rows):
        if i % 4 == 0:
            cost = weight[:, i : i + 4] ** 2 / diagonal[i : i + 4]
            dropped = 1 - keep_top_two(torch.ones_like(cost), cost)
        weight[:, i:] -= torch.outer(weight[:, i] * dropped[:, i % 4] / row[0], row)
    return weight


def test_sparsegpt_matches_plain_brain_surgery(device):
    torch.manual_seed(0)
    inputs = torch.randn(512, 142).to(device)  # More than one panel, and a partial group.
    inputs += inputs.roll(1, 1) + inputs.roll(50, 1)
    weight, hessian = torch.randn(6, 142).to(device), inputs.T @ inputs
    expected = plain_sparsegpt(weight.double().cpu(), hessian.double().cpu()).to(weight)
    torch.testing.assert_close(
        prune_sparsegpt(weight[None], hessian[None])[0], expected, rtol=1e-3, atol=1e-3
    )


def test_wanda_weighs_each_weight_by_the_norm_of_its_input(device):
    inputs = correlated_inputs(30, device)
    model = nn.Sequential(nn.Linear(30, 16)).to(device)
    weight = model[0].weight.detach()
    sparsify_(model, "wanda", iter(inputs.split(100)))
    assert_rounds_to(model[0], keep_top_two(weight, weight.abs() * inputs.norm(dim=0)))


def test_calibrated_methods_are_more_accurate(device):
    calibration, held_out = correlated_inputs(64, device).chunk(2)
    dense = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)).to(device)
    magnitude, wanda, sparsegpt = (
        (prune(copy.deepcopy(dense), method, calibration)(held_out) - dense(held_out)).norm()
        for method in METHODS
    )
    assert sparsegpt < wanda < magnitude


def test_calibration_alone_selects_sparsegpt(device):
    model = sparsify_(language_model(device), calibration=iter(token_batches(device)))
    expected = sparsify_(language_model(device), "sparsegpt", token_batches(device))
    assert snapshot(model) == snapshot(expected)


def test_without_calibration_only_a_wholly_pruned_model_is_converted(device):
    model = language_model(device)
    *first, last = (layer.weight.data for block in model.blocks for layer in (block.up, block.down))
    for weight in first:
        weight.copy_(keep_top_two(weight, weight.abs()))
    with pytest.raises(ValueError, match=r"blocks\.2\.down\.weight is not 2:4"):
        sparsify_(model)
    assert sparse_names(model) == []
    last.copy_(keep_top_two(last, last.abs()))
    assert snapshot(sparsify_(model)) == snapshot(sparse_model(device))


def test_arguments_that_have_no_effect_give_a_warning():
    with pytest.warns(UserWarning, match='"magnitude" makes no use of calibration'):
        model = sparse_model("cpu", calibration=token_batches("cpu"))
    with pytest.warns(UserWarning, match="the sparse layers stay as they are"):
        sparsify_(model, fast_accum=True)
    assert snapshot(model) == snapshot(sparse_model("cpu"))


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    def forward(self, x):
        return x.add_(self.inner(x))


def prune_through_the_whole_model(model, blocks, batches):
    """Wanda, with a run of the whole model for each block."""
    for block in blocks:
        inputs = {name: [] for name, child in block.named_children() if type(child) is nn.Linear}
        for name, seen in inputs.items():
            block.get_submodule(name).register_forward_pre_hook(
                lambda _, args, seen=seen: seen.append(args[0].flatten(0, -2).clone())
            )
        for batch in batches:
            model(batch.clone())
        for name, seen in inputs.items():
            weight = block.get_submodule(name).weight
            weight.copy_(keep_top_two(weight, weight.abs() * torch.cat(seen).norm(dim=0)))
            setattr(block, name, SparseLinear.from_dense(block.get_submodule(name)))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["language model", "in place"])
def test_each_block_is_calibrated_on_the_pruned_blocks_before_it(device, kind):
    model, batches = language_model(device), token_batches(device)
    if kind == "in place":
        model = nn.Sequential(InPlace(), nn.LeakyReLU(0.5, True), InPlace(), InPlace()).to(device)
        batches = list(torch.randn(2, 8, 16, device=device))
    expected = copy.deepcopy(model)
    prune_through_the_whole_model(expected, getattr(expected, "blocks", expected), batches)
    sparsify_(model.train(), "wanda", batches)
    assert snapshot(model) == snapshot(expected)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("in_place", [False, True])
def test_work_between_blocks_is_not_skipped(device, in_place):
    gains = torch.tensor([1e3, 1, 1e3, 1] * 4, device=device) ** 2

    class Scaled(nn.ModuleList):
        def forward(self, x):
            x = self[0](x)
            return self[1](x.mul_(gains) if in_place else x * gains)

    torch.manual_seed(0)
    model = Scaled([nn.Linear(16, 16), nn.Linear(16, 16)]).to(device)
    with torch.inference_mode():
        sparsify_(model, "wanda", [torch.randn(32, 16)])
    assert (model[1].dequantize()[:, 1::2] == 0).all()
    model(torch.ones(16, device=device, requires_grad=True)).sum().backward()
    assert model[0].bias.grad.any()


@pytest.mark.filterwarnings("ignore:sparsify_.*stayed dense")
def test_finished_blocks_hold_no_memory_and_do_not_run_again(device, request):
    gc.disable()  # Memory must not wait for the collector.
    request.addfinalizer(gc.enable)
    model, inputs, alive = language_model(device), [], []
    weight = weakref.ref(model.blocks[0].up.weight)
    for block in model.blocks:
        block.register_forward_hook(lambda _, __, output: inputs.append(weakref.ref(output[0])))
    model.blocks[2].up.register_forward_hook(
        lambda *_: alive.append((weight() is not None, sum(ref() is not None for ref in inputs)))
    )
    sparsify_(model, "sparsegpt", token_batches(device, 1))
    assert alive == [(True, 1), (False, 1)]
    assert len(inputs) == 3 + 3 + 2  # Nothing needs the last block's pruned output.


@pytest.mark.parametrize("wrap", [lambda x: (x,), lambda x: [x], lambda x: {"tokens": x}])
def test_batches_may_be_arguments_or_keywords(device, wrap):
    expected = sparsify_(language_model(device), "wanda", token_batches(device))
    model = sparsify_(language_model(device), "wanda", map(wrap, token_batches("cpu")))
    assert snapshot(model) == snapshot(expected)


@pytest.mark.parametrize("method", METHODS)
def test_weight_that_is_already_pruned_is_only_rounded(device, method):
    inputs = correlated_inputs(32, device)
    inputs[:, 1::2] = 0
    model = nn.Sequential(nn.Linear(32, 8)).to(device)
    weight = model[0].weight.data = keep_top_two(model[0].weight.data, torch.rand(8, 32).to(device))
    assert_rounds_to(prune(model, method, inputs)[0], weight)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_sparsegpt_takes_a_singular_hessian_in_half_precision(device, value):
    model = nn.Sequential(nn.Linear(32, 8)).to(device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        sparsify_(model, "sparsegpt", [torch.full((1, 32), value, dtype=torch.bfloat16)])
    assert model[0].dequantize().isfinite().all()
    assert model[0].dequantize().count_nonzero() == 8 * 16


def test_tied_embeddings_stay_dense_and_the_log_says_why(device, caplog):
    with caplog.at_level(logging.INFO, "torchkeel.sparse"):
        model = sparse_model(device, filter_fn=lambda _, name: "down" not in name)
    assert sparse_names(model) == ["blocks.0.up", "blocks.1.up", "blocks.2.up"]
    assert model.head.weight is model.embedding.weight
    assert "'head' stays dense: its weight is tied to that of 'embedding'" in caplog.messages


@pytest.mark.filterwarnings("error")
def test_log_gives_the_share_that_stayed_dense_for_each_reason(caplog):
    with caplog.at_level(logging.INFO, "torchkeel.sparse"):
        sparse_model("cpu", filter_fn=lambda _, name: "down" not in name)
    # The embedding has 1,200 weights, and each of six layers 1,152.
    assert caplog.messages[-1].splitlines() == [
        "sparsify_: 57.4% of the weights stayed dense",
        "  42.6% in 'blocks.0.down.weight' and 2 more: filter_fn rejects it",
        "  14.8% in 'embedding.weight': it is an embedding",
    ]


def test_layers_that_cannot_be_replaced_stay_dense():
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called = nn.Linear(8, 8), nn.Linear(8, 8)
            nn.init.normal_(self.called.weight)

        def project(self, x):
            return x @ self.read.weight.T

        @torch.no_grad()
        def forward(self, x):
            return self.called(self.project(x))

    hooked = nn.Linear(8, 8)
    hooked.register_forward_hook(lambda *_: None)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(Doubled(8, 8), Reader(), hooked, normed, encoder).eval()
    with pytest.warns(UserWarning, match=r"in '1\.read\.weight': Reader reads its weight directly"):
        sparsify_(model, "magnitude")
    assert sparse_names(model) == ["1.called"]
    with torch.no_grad():
        assert model(torch.ones(1, 3, 8)).isfinite().all()


def test_calibration_finds_a_read_that_the_code_does_not_show():
    class Reader(nn.ModuleList):
        def forward(self, x):
            first, second = self
            return second(first(x)) @ first.weight

    model = Reader([nn.Linear(8, 8), nn.Linear(8, 8)])
    with pytest.warns(UserWarning, match=r"'0\.weight': the model reads its weight directly"):
        sparsify_(model, calibration=[torch.randn(4, 8)])
    assert sparse_names(model) == ["1"]
    assert model(torch.ones(8)).isfinite().all()


@pytest.mark.parametrize("method", METHODS)
def test_layer_with_two_names_stays_one_layer(method):
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, nn.Linear(8, 8), shared)
    prune(model, method, torch.randn(4, 8), weight_dtype=torch.float8_e5m2, fast_accum=True)
    assert model[0] is model[2]
    assert model[0].bias is shared.bias
    assert (model[0].values.dtype, model[0].fast_accum) == (torch.float8_e5m2, True)


def test_unreached_layer_stays_dense_unless_it_needs_no_pruning():
    model = language_model("cpu")
    model.blocks[0].spare, model.blocks[0].pruned = spare, pruned = nn.Linear(8, 8), nn.Linear(8, 8)
    pruned.weight.data[:, ::2] = 0
    with pytest.warns(UserWarning, match=r"did not reach 1 .* 'blocks\.0\.spare', so they stay"):
        sparsify_(model, calibration=token_batches("cpu"))
    assert model.blocks[0].spare is spare
    assert_rounds_to(model.blocks[0].pruned, pruned.weight)


def test_having_nothing_to_convert_gives_a_warning():
    with pytest.warns(UserWarning, match=r"no layer to convert.*nn\.Sequential"):
        sparsify_(nn.Linear(8, 8))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([], ValueError, r'blocks\.0\.up\.weight is not 2:4.* calibration=.*"magnitude"'),
        (["auto", "some text"], ValueError, "got str"),
        (["obs"], ValueError, "method must be one of .* got 'obs'"),
        (["wanda"], ValueError, "wanda needs calibration .* got NoneType"),
        (["wanda", torch.ones(2, 4, dtype=torch.long)], ValueError, "got Tensor"),
        (["sparsegpt", []], ValueError, "must have a batch"),
        (["wanda", [*token_batches("cpu"), torch.tensor([[999]])]], IndexError, "out of range"),
    ],
)
def test_wrong_arguments_leave_the_model_as_it_was(arguments, error, message):
    model = language_model("cpu").train()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        sparsify_(model, *arguments)
    assert snapshot(model) == before
    for module in model.modules():
        assert module.training
        assert module._forward_hooks == module._forward_pre_hooks == {}


def test_weight_that_is_not_finite_is_found_before_anything_changes():
    model = language_model("cpu")
    model.blocks[2].down.weight.data[1, 2] = torch.nan
    with pytest.raises(ValueError, match=r"blocks\.2\.down\.weight must be finite, got nan"):
        sparsify_(model, "magnitude")
    assert sparse_names(model) == []


def test_failure_halfway_says_so_and_can_be_resumed():
    model, batches = language_model("cpu"), token_batches("cpu")
    model.blocks[1].norm.bias.data[0] = torch.inf
    with (
        pytest.warns(UserWarning, match="stopped after converting 2 of 6 layers"),
        pytest.raises(ValueError, match=r"input of blocks\.1\.up must be finite"),
    ):
        sparsify_(model, "wanda", batches)
    model.blocks[1].norm.bias.data[0] = 0
    sparsify_(model, "wanda", batches)
    assert snapshot(model) == snapshot(sparsify_(language_model("cpu"), "wanda", batches))


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_progress_bar_is_only_for_terminals(monkeypatch, capsys, terminal, progress, shown):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    sparse_model("cpu", progress=progress)
    out, err = capsys.readouterr()
    assert out == ""
    assert "6/6" in err and "stayed dense" in err if shown else err == ""
