"""Reads text, cuts it into documents and packs them into sequences of bytes."""

import codecs
import os
import random
import re
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

VOCABULARY = 256
END_OF_DOCUMENT = 0  # Text has no NUL.
MIN_BYTES = 256
MAX_BYTES = 8 * 2**20  # Several times what a default run trains on.

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Control characters other than bell, white space, end of file and escape.
_NOT_TEXT = re.compile(r"[\x00-\x06\x0e-\x19]")


class TextError(ValueError):
    """The text cannot be trained on."""


@dataclass
class Corpus:
    source: str
    texts: list[bytes] = field(default_factory=list)  # UTF-8, with "\n" for line ends.
    notes: list[str] = field(default_factory=list)  # What was guessed or left out.

    @property
    def size(self) -> int:
        return sum(map(len, self.texts))


class Batch(NamedTuple):
    """Each is int64 [batch, length]."""

    tokens: Tensor
    targets: Tensor
    documents: Tensor


def python_library() -> Corpus:
    """The standard library's top-level sources and the language reference that `help` shows."""
    from pydoc_data.topics import topics

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    corpus = _read_files("Python's library and reference", files, encoding=None)
    corpus.texts += [text.encode() for text in topics.values()]
    return corpus


def read(path: Path, encoding: str | None = None) -> Corpus:
    """A file, or the text files in a folder and below it, but for hidden ones."""
    if os.path.isdir(path):
        corpus = _read_files(str(path), _visible_files(path), encoding)
    else:
        corpus = Corpus(str(path))
        _add_file(corpus, path, encoding, MAX_BYTES)
    if corpus.size < MIN_BYTES:
        found = f"{path} has {corpus.size} bytes of text, and at least {MIN_BYTES} are needed"
        raise TextError(". ".join([found, *corpus.notes]))
    return corpus


def split(corpus: Corpus, min_bytes: int) -> list[bytes]:
    """A document ends with its file, or at the first blank line after `min_bytes`."""
    blank_lines = re.compile(rb"\n(?:[ \t]*\n)+")
    documents = []
    for text in corpus.texts:
        start = 0
        while gap := blank_lines.search(text, start + min_bytes):
            documents.append(text[start : gap.start()])
            start = gap.end()
        documents.append(text[start:])
    return documents


def pack(documents: list[bytes], batch: int, length: int, seed: int) -> Iterator[Batch]:
    """Endless batches of shuffled documents, laid end to end with no padding."""
    order = random.Random(seed)
    needed = batch * (length + 1)
    stream = bytearray()
    while True:
        for document in order.sample(documents, len(documents)):
            stream += document + bytes([END_OF_DOCUMENT])
            while len(stream) >= needed:
                rows = torch.frombuffer(stream[:needed], dtype=torch.uint8).long().view(batch, -1)
                del stream[:needed]
                tokens = rows[:, :-1]
                # The mark opens the next document, whose first byte is predicted from it.
                yield Batch(tokens, rows[:, 1:], (tokens == END_OF_DOCUMENT).cumsum(-1))


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(os.path.isfile, paths)


def _read_files(source: str, files: Iterable[Path], encoding: str | None) -> Corpus:
    corpus = Corpus(source)
    skipped = []
    room = MAX_BYTES
    for file in files:
        try:
            room -= _add_file(corpus, file, encoding, room)
        except TextError as error:
            skipped.append(error)
        if room < 0:
            break
    if skipped:
        corpus.notes.append(f"Skipped {len(skipped)} file(s). The first: {skipped[0]}")
    return corpus


def _add_file(corpus: Corpus, path: Path, encoding: str | None, room: int) -> int:
    """Returns how many bytes it read, which is more than `room` if it had to stop there."""
    try:
        with path.open("rb") as file:
            data = file.read(room + 1)
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    whole = len(data) <= room
    text, guessed = _decode(data, whole, path, encoding)
    if control := _NOT_TEXT.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise TextError(
            f"{path} is not plain text: line {line} has the control character {control[0]!r}. "
            "If it is UTF-16 with no byte order mark, pass --encoding utf-16-le"
        )
    if guessed:
        corpus.notes.append(f"{path} is not UTF-8 and was read as Windows-1252; see --encoding")
    if not whole:
        corpus.notes.append(f"Only the first {MAX_BYTES // 2**20} MiB were read")
    # Files that were joined have byte order marks in the middle too.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").strip()
    if text:
        corpus.texts.append(text.encode(errors="replace"))
    return len(data)


def _decode(data: bytes, whole: bool, path: Path, encoding: str | None) -> tuple[str, bool]:
    """The text, and whether its encoding was a guess."""
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    known = next(marked, encoding)
    try:
        return codecs.getincrementaldecoder(known or "utf-8")().decode(data, final=whole), False
    except UnicodeError as error:
        if known is not None:
            raise TextError(f"{path} is not valid {known}: {error}") from None
    return data.decode("cp1252", errors="replace"), True
