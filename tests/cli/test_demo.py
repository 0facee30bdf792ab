import codecs
import json
import math
import statistics

import pytest
import torch

from torchkeel.demo import attention, corpus
from torchkeel.demo.model import Model, ModelShape

TEXT = "Café “au lait” costs 3 €.\nA second line.\n\n" * 10 + "The end."


def test_losses_fall_and_follow_those_of_plain_attention(torchkeel, device, request):
    status, out, _ = torchkeel("demo", "--device", device, "--steps", 20, "--json")
    report = json.loads(out)
    ours, plain = report["torchkeel"]["losses"], report["pytorch"]["losses"]

    assert status == 0
    assert report["backend"].startswith(
        "cpu" if device == "cpu" else request.getfixturevalue("gpu_backend")
    )
    assert len(ours) == len(plain) == 20
    assert ours[0] == pytest.approx(math.log(corpus.VOCABULARY), abs=0.5)
    assert statistics.mean(ours[-5:]) < ours[0] - 1.5
    # A mean over thousands of tokens is far steadier than the dtype's precision.
    loss_bound, logit_bound = {"cpu": (1e-3, 1e-4), "cuda": (0.02, 0.25)}[device]
    assert ours == pytest.approx(plain, abs=loss_bound)
    assert report["largest_loss_difference"] <= loss_bound
    assert report["largest_logit_difference"] <= logit_bound


def test_report_tells_the_back_end_the_speed_and_why_there_was_no_gpu(
    torchkeel, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    text, saved = tmp_path / "[bold]notes.txt", tmp_path / "report.json"
    text.write_text(TEXT, encoding="utf-8")

    status, out, err = torchkeel("demo", "--text", text.name, "--steps", 2, "--output", saved)
    report = json.loads(saved.read_text())
    assert status == 0
    assert "Using the CPU: PyTorch sees no GPU" in err
    assert "Step 2 of 2" in err
    assert f"[bold]notes.txt: {len(TEXT.encode())} bytes" in out
    assert report["backend"] in out
    assert f"{report['torchkeel']['tokens_per_second']:,.0f}" in out
    assert f"{report['pytorch']['losses'][-1]:.4f}" in out


def test_model_sees_neither_later_bytes_nor_other_documents():
    torch.manual_seed(0)
    model = Model(ModelShape(layers=2, heads=4, key_heads=2, head_dim=8, hidden=16))
    documents = (torch.arange(60) // 20)[None]
    attend = attention.with_torchkeel(documents, attention.alibi_slopes(4, "cpu"))
    tokens = torch.randint(1, 200, (1, 60))
    edited = tokens.clone()
    edited[0, 30] += 1
    changed = (model(tokens, attend) != model(edited, attend)).any(-1)[0]
    assert changed.nonzero().flatten().tolist() == list(range(30, 40))


def test_packing_keeps_every_document_whole_and_numbers_them():
    documents = [b"one", b"second", b"the third"]
    batch = next(corpus.pack(documents, batch=1, length=20, seed=0))
    stream = bytes([*batch.tokens[0].tolist(), batch.targets[0, -1].item()])
    assert sorted(stream.split(b"\0")) == [b"", *documents]
    assert batch.targets[0, :-1].equal(batch.tokens[0, 1:])
    assert batch.documents[0].tolist() == [stream[: i + 1].count(0) for i in range(20)]


def test_documents_end_at_a_blank_line_once_they_are_long_enough():
    text = corpus.Corpus("", [b"a\n\nbcdef\ng\n \n\n  hijklmn\n\no", b"p"])
    assert corpus.split(text, min_bytes=5) == [b"a\n\nbcdef\ng", b"  hijklmn", b"o", b"p"]


def test_default_text_has_both_source_code_and_prose():
    text = b"".join(corpus.python_library().texts)
    assert b"def makedirs(" in text
    assert b'The "assert" statement' in text


SAVED_FORMS = {
    "utf-8": TEXT.encode(),
    "utf-8-bom": TEXT.encode("utf-8-sig"),
    "utf-16-le": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "padded": f"\n\n{TEXT}\n\n".encode(),
    "cp1252": TEXT.encode("cp1252"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_text_is_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "text").write_bytes(SAVED_FORMS[form])
    text = corpus.read(tmp_path / "text")
    assert text.texts == [TEXT.encode()]
    assert ("Windows-1252" in "".join(text.notes)) == (form == "cp1252")


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le"])
def test_encoding_can_be_named(tmp_path, encoding):
    (tmp_path / "text").write_text("日本語の文章。" * 30, encoding=encoding)
    assert corpus.read(tmp_path / "text", encoding).texts == [("日本語の文章。" * 30).encode()]


def test_folder_gives_its_visible_text_files_and_tells_what_it_skipped(tmp_path):
    for name, data in {
        "a.txt": TEXT.encode(),
        "empty.txt": b"",
        "picture.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "below/b.md": b"Deeper.",
        ".git/config": b"Hidden.",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    (tmp_path / "broken-link").symlink_to("nowhere")

    text = corpus.read(tmp_path)
    assert text.texts == [TEXT.encode(), b"Deeper."]
    (note,) = text.notes
    assert "Skipped 1 file" in note
    assert "picture.png" in note


def test_long_text_is_cut_between_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_BYTES", 300)
    (tmp_path / "text").write_text("€" * 200, encoding="utf-8")
    for path in tmp_path / "text", tmp_path:
        text = corpus.read(path)
        assert text.texts == [("€" * 100).encode()]
        assert "Only the first" in text.notes[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file or directory"),
        (b"", "has 0 bytes of text"),
        (codecs.BOM_UTF8 + b" \r\n" * 200, "has 0 bytes of text"),
        (b"Tiny.", "has 5 bytes of text, and at least 256 are needed"),
        (b"One\ntwo\0" * 50, r"not plain text: line 2 has the control character '\x00'"),
        (TEXT.encode("utf-16-le"), "--encoding utf-16-le"),
        (TEXT.encode("utf-16")[:-1], "is not valid utf-16"),
    ],
    ids=["missing", "empty", "blank", "tiny", "binary", "unmarked-utf-16", "truncated-utf-16"],
)
def test_unusable_text_is_explained(torchkeel, tmp_path, data, message):
    path = tmp_path / "text"
    if data is not None:
        path.write_bytes(data)
    status, out, err = torchkeel("demo", "--text", path)
    assert (status, out) == (2, "")
    assert str(path) in err
    assert message in err
