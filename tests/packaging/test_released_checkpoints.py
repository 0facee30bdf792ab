"""What each release wrote still loads, and gives the outputs that it gave then.

Run as a program, this writes the present release's folder. An older folder is never written again.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torchkeel
from torchkeel import rnn, sparse
from torchkeel.attention import PagedCache

CHECKPOINTS = Path(__file__).with_name("checkpoints")


def dense_model():
    """The first layer's sizes need padding, and the last is left dense."""
    return nn.Sequential(nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 8, bias=False))


def sparse_layer():
    return sparse.SparseLinear.from_dense(nn.Linear(40, 24))


def lstm():
    return rnn.LSTM(40, 6, num_layers=2, bidirectional=True, proj_size=4, precision="ieee")


def paged_cache():
    cache = PagedCache(batch=2, max_length=8, pages=4, key_heads=1, head_dim=2, page_size=2)
    tokens = torch.arange(6.0).view(1, 1, 3, 2)
    cache.reserve(1, 4)
    cache.append(tokens, -tokens, sequence=1)
    return cache


def write(folder):
    torch.manual_seed(0)
    inputs, resets = torch.randn(5, 2, 40), torch.rand(5, 2) < 0.3
    model, layer, recurrent = dense_model(), sparse_layer(), lstm()
    model[0] = sparse.SparseLinear.from_dense(model[0])
    folder.mkdir(parents=True)
    sparse.save(model, folder)
    torch.save(layer.state_dict(), folder / "sparse_linear.pt")
    torch.save(layer, folder / "pickled_sparse_linear.pt")
    torch.save(recurrent.state_dict(), folder / "lstm.pt")
    torch.save(paged_cache(), folder / "paged_cache.pt")
    with torch.no_grad():
        outputs = {"model": model(inputs), "sparse_linear": layer(inputs)}
        outputs["lstm"] = recurrent(inputs, resets=resets)[0].contiguous()
    save_file({"inputs": inputs, "resets": resets, **outputs}, folder / "expected.safetensors")


@pytest.fixture(params=sorted(CHECKPOINTS.glob("*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    return load_file(release / "expected.safetensors")


def test_this_release_has_a_checkpoint():
    assert (CHECKPOINTS / torchkeel.__version__).is_dir()


def test_saved_model_loads_into_a_dense_one(release, expected):
    model = sparse.load_(dense_model(), release)
    assert [type(layer) for layer in model] == [sparse.SparseLinear, nn.ReLU, nn.Linear]
    torch.testing.assert_close(model(expected["inputs"]), expected["model"])


def test_state_dict_of_a_sparse_layer_loads(release, expected):
    layer = sparse_layer()
    layer.load_state_dict(torch.load(release / "sparse_linear.pt"))
    torch.testing.assert_close(layer(expected["inputs"]), expected["sparse_linear"])


def test_pickle_of_a_sparse_layer_loads(release, expected):
    layer = torch.load(release / "pickled_sparse_linear.pt", weights_only=False)
    torch.testing.assert_close(layer.float()(expected["inputs"]), expected["sparse_linear"])


def test_state_dict_of_an_lstm_loads(release, expected):
    layer = lstm()
    layer.load_state_dict(torch.load(release / "lstm.pt"))
    output, _ = layer(expected["inputs"], resets=expected["resets"])
    torch.testing.assert_close(output, expected["lstm"])


def test_pickle_of_a_paged_cache_goes_on_as_a_new_one_does(release):
    loaded, new = torch.load(release / "paged_cache.pt", weights_only=False), paged_cache()
    for cache in (loaded, new):
        cache.share_prefix(1, 0, 3)
        cache.append(*torch.ones(2, 2, 1, 1, 2))
        cache.release(1)
    assert loaded.free_pages == new.free_pages == 2
    for name in ("key", "value", "lengths", "page_table"):
        assert torch.equal(getattr(loaded, name), getattr(new, name)), name


def test_checkpoint_of_a_later_format_says_to_upgrade(release, tmp_path):
    tensors = load_file(release / "sparse_model.safetensors")
    save_file(tensors, tmp_path / "sparse_model.safetensors", {"torchkeel.sparse.version": "99"})
    with pytest.raises(sparse.CheckpointError, match="got 99; a later torchkeel may read it"):
        sparse.load_(dense_model(), tmp_path)


if __name__ == "__main__":
    write(CHECKPOINTS / torchkeel.__version__)
