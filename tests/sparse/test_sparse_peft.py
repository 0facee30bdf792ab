"""LoRA with peft, added before or after `sparsify_`."""

import copy

import pytest
import torch
from processes import run_python
from tiny_models import pretrained_model, snapshot, sparse_names, token_batches
from torch import nn

from torchkeel.sparse import SparseLinear, load_, save, sparsify_

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*fan_in_fan_out", "ignore:.*merging an adapter")

ORDERS = ["adapters first", "sparsify_ first"]


def adapt(model, order, targets="all-linear", **options):
    config = peft.LoraConfig(r=4, target_modules=targets, **options)
    if order == "adapters first":
        return sparsify_(peft.get_peft_model(model, config), "magnitude")
    return peft.get_peft_model(sparsify_(model, "magnitude"), config)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("kind", "layers"), [("gpt2", 8), ("llama", 14)])
def test_adapters_train_and_load_onto_another_sparse_model(device, tmp_path, kind, layers, order):
    model, (tokens,) = adapt(pretrained_model(kind).to(device), order), token_batches(device, 1)
    assert len(sparse_names(model)) == layers
    assert all(name.endswith(".base_layer") for name in sparse_names(model))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert len(trained) == 2 * layers
    optimizer, losses = torch.optim.Adam(trained, lr=0.01), []
    for _ in range(8):
        losses.append(loss := model(tokens, labels=tokens).loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.1

    model.save_pretrained(tmp_path, save_embedding_layers=False)
    base = sparsify_(pretrained_model(kind).to(device), "magnitude")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("order", ORDERS)
def test_adapter_adds_its_product_to_the_sparse_output(device, order):
    model = nn.Sequential(nn.Linear(32, 16)).to(device)
    model, x = adapt(model, order, init_lora_weights=False), torch.randn(5, 32, device=device)
    (layer,) = model.base_model.model
    update = layer.lora_B.default(layer.lora_A.default(x)) * layer.scaling["default"]
    assert torch.equal(model(x), layer.base_layer(x) + update)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16)])
def test_merging_gives_the_dense_model_with_nothing_lost(device, kind, dtype, order):
    model = adapt(pretrained_model(kind), order, init_lora_weights=False).to(device, dtype)
    dense = pretrained_model(kind).to(device, dtype)
    for name in sparse_names(model.base_model.model):
        weight = model.base_model.model.get_submodule(name).dequantize(dtype)
        target = dense.get_submodule(name.removesuffix(".base_layer")).weight
        target.data.copy_(weight.T if kind == "gpt2" else weight)
    dense = peft.get_peft_model(dense, peft.LoraConfig(r=4, target_modules="all-linear")).to(dtype)
    dense.load_state_dict(model.state_dict(), strict=False)

    with pytest.warns(UserWarning, match=r"makes its layer dense.*sparsify_"):
        merged = model.merge_and_unload()
    assert snapshot(merged) == snapshot(dense.merge_and_unload())
    assert sparse_names(sparsify_(merged, calibration=token_batches(device)))


@pytest.mark.parametrize("order", ORDERS)
def test_unmerging_and_unloading_bring_back_the_very_same_weights(device, order):
    model = adapt(pretrained_model("gpt2").to(device), order, init_lora_weights=False)
    before = snapshot(model)
    model.merge_adapter()
    assert sparse_names(model) == []
    model.unmerge_adapter()
    assert snapshot(model) == before
    expected = sparsify_(pretrained_model("gpt2").to(device), "magnitude")
    assert snapshot(model.unload()) == snapshot(expected)


@pytest.mark.parametrize("order", ORDERS)
def test_second_adapter_leaves_the_first_as_it_was(order):
    model = adapt(pretrained_model("llama"), order, ["q_proj"], init_lora_weights=False)
    (tokens,) = token_batches("cpu", 1)
    first = model(tokens).logits
    model.add_adapter("second", peft.LoraConfig(target_modules="all-linear"))
    assert sum("lora_A.second" in name for name in model.state_dict()) == 14
    assert torch.equal(model(tokens).logits, first)


def test_calibration_runs_through_the_adapters_and_spares_all_that_they_train(tmp_path):
    config = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["o_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(pretrained_model("llama"), config)
    dense, trained = copy.deepcopy(model), [x for x in model.parameters() if x.requires_grad]
    sparsify_(model, calibration=token_batches("cpu"))
    assert len(sparse_names(model)) == 12
    assert {id(x) for x in model.parameters() if x.requires_grad} == set(map(id, trained))
    save(model, tmp_path)
    assert snapshot(load_(dense, tmp_path)) == snapshot(model)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_adapter_that_needs_the_dense_weight_is_refused(options):
    with pytest.raises(ValueError, match="must be plain LoRA"):
        adapt(pretrained_model("llama"), "sparsify_ first", **options)


def test_layer_stays_dense_under_an_adapter_that_reads_its_weight():
    with pytest.warns(UserWarning, match="its adapter is not plain LoRA"):
        model = adapt(pretrained_model("llama"), "adapters first", ["up_proj"], use_dora=True)
    assert not any("up_proj" in name for name in sparse_names(model))
    assert model(token_batches("cpu")[0]).logits.isfinite().all()


def test_model_with_adapters_inside_is_not_saved_as_a_whole(tmp_path):
    model = adapt(pretrained_model("llama"), "sparsify_ first")
    with pytest.raises(ValueError, match="must have no adapters"):
        model.get_base_model().save_pretrained(tmp_path)


def test_transformers_adds_and_saves_adapters_itself(tmp_path):
    model = sparsify_(pretrained_model("llama"), "magnitude")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert isinstance(model.model.layers[0].self_attn.q_proj.base_layer, SparseLinear)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


IMPORTED_LATER = """
import sys, torch
from torchkeel.sparse import sparsify_

model = sparsify_(torch.nn.Sequential(torch.nn.Linear(8, 8)), "magnitude")
assert "peft" not in sys.modules
import peft

peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))(torch.ones(8)).sum().backward()
"""


@pytest.mark.any_torch
def test_peft_may_be_imported_after_the_layers_were_made():
    assert "cannot take sparse layers" not in run_python("-c", IMPORTED_LATER).stderr


@pytest.mark.parametrize("name", ["o_proj", "mlp"])
def test_a_sparse_module_to_save_trains_its_weights_and_loads_again(tmp_path, name):
    base, (tokens,) = sparsify_(pretrained_model("llama"), "magnitude"), token_batches("cpu", 1)
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=[name])
    model = peft.get_peft_model(copy.deepcopy(base), config)
    model(tokens, labels=tokens).loss.backward()
    weights = [
        x for key, x in model.named_parameters() if "modules_to_save" in key and x.dim() == 2
    ]
    assert len(weights) == {"o_proj": 2, "mlp": 6}[name]
    assert all(weight.grad.any() for weight in weights)
    torch.optim.SGD(weights, lr=1).step()

    model.save_pretrained(tmp_path, save_embedding_layers=False)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
