"""A padded calibration batch prunes a model exactly as its sequences do without their padding."""

import pytest
import torch
from tiny_models import VOCABULARY, pretrained_model, snapshot, sparse_names
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from torchkeel.sparse import sparsify_


def sequences(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]


def padded(rows, side="right", value=0):
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)


class Encoder(nn.Module):
    """Its layer sees the tokens in one flat list, in which sequences take turns."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.layer = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 16)

    def forward(self, tokens, attention_mask=None, images=None):
        return self.layer(self.embedding(tokens.T.flatten()))


MASKS = {
    "bool": lambda mask: mask,
    "integer": lambda mask: mask.long(),
    "float": lambda mask: mask.float(),
    "additive": lambda mask: mask.float().log(),
    "causal": lambda mask: mask[:, None, None].expand(-1, 1, mask.size(1), -1).tril(),
    "additive, 4-D": lambda mask: ~mask[:, None, None] * -1e4,
}


@pytest.mark.parametrize("as_keywords", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_every_form_of_mask_leaves_out_its_padding(device, mask, as_keywords):
    rows = sequences(3, 0, 20, 7)
    batch = {"tokens": padded(rows), "attention_mask": MASKS[mask](padded(rows) != 0)}
    batch = batch if as_keywords else tuple(batch.values())
    model = sparsify_(Encoder().to(device), calibration=[batch])
    expected = sparsify_(Encoder().to(device), calibration=[row[None] for row in rows])
    assert snapshot(model) == snapshot(expected)


def test_padded_batch_that_cannot_be_cut_into_sequences_is_refused():
    model, tokens, images = Encoder(), padded(sequences(3, 5)), torch.ones(3, 8)
    with pytest.raises(ValueError, match=r"images must have an entry for each .* 2 sequences"):
        sparsify_(model, calibration=[(tokens, tokens != 0, images)])
    assert sparse_names(model) == []
    sparsify_(model, calibration=[(tokens[:1], tokens[:1] != 0, images)])
    assert sparse_names(model) == ["layer"]


@pytest.mark.parametrize(("kind", "side"), [("gpt2", "left"), ("llama", "right"), ("opt", "left")])
def test_language_model_is_calibrated_without_padding(kind, side):
    transformers = pytest.importorskip("transformers")
    rows = sequences(3, 20, 7)
    tokens = padded(rows, side)
    batch = transformers.BatchEncoding({"input_ids": tokens, "attention_mask": tokens != 0})
    model = sparsify_(pretrained_model(kind), calibration=[batch])
    expected = sparsify_(pretrained_model(kind), calibration=[row[None] for row in rows])
    assert snapshot(model) == snapshot(expected)


@pytest.mark.filterwarnings("ignore:sparsify_.*stayed dense")
@pytest.mark.parametrize("name", ["labels", "decoder_input_ids"])
def test_encoder_and_decoder_each_lose_their_own_padding(name):
    pytest.importorskip("transformers")
    sources, targets = sequences(12, 4), sequences(5, 12)
    batch = {"input_ids": padded(sources), "attention_mask": padded(sources) != 0}
    if name == "labels":
        batch[name] = padded(targets, value=-100)
    else:
        batch |= {name: padded(targets), "decoder_attention_mask": padded(targets) != 0}
    pairs = [{"input_ids": s[None], name: t[None]} for s, t in zip(sources, targets, strict=True)]
    model, expected = (
        sparsify_(pretrained_model("t5", auto="AutoModelForSeq2SeqLM"), calibration=batches)
        for batches in ([batch], pairs)
    )
    assert snapshot(model) == snapshot(expected)
