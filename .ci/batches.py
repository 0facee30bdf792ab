"""Joins source files into fewer units, since clang-tidy spends most of its time on headers."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

LARGEST_BATCH = 20  # Keeps the cores evenly busy, and a failed batch cheap.

UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.M | re.S)
# clang-format leaves only the declarations of a namespace unindented.
DECLARED_NAME = re.compile(r"^(?!TEST|INSTANTIATE|template)[\w\[].*?\b(\w+)(?:[(\[{]| [={:])", re.M)
IMPORTED_NAME = re.compile(r"^ *(?:using [\w:]+::|namespace )(\w+)(?:;| =)", re.M)
# Highway's files, which include themselves, all define a macro.
REACHES_LATER_FILES = re.compile(
    r"^(#(define|undef|pragma) |#include .*(host_cuda|on_host)|using namespace (?!std::))", re.M
)


@dataclass(frozen=True)
class Source:
    path: Path
    flags: tuple[str, ...]
    text: str

    @property
    def is_header(self):
        return self.path.suffix == ".cuh"

    @cached_property
    def private_names(self):
        return set(DECLARED_NAME.findall("".join(UNNAMED_NAMESPACE.findall(self.text))))

    @cached_property
    def must_be_alone(self):
        if REACHES_LATER_FILES.search(self.text):
            return True
        # Another file's use of a name would hide that this one's `using` is idle.
        code = re.sub(r"//.*", "", self.text)
        imported = IMPORTED_NAME.findall(code)
        return any(
            len(re.findall(rf"\b{name}\b", code)) <= imported.count(name) for name in imported
        )

    def can_join(self, other):
        if self.is_header or other.is_header:
            return (self.path.parent, self.flags) == (other.path.parent, other.flags)
        return (
            self.flags == other.flags
            and not (self.must_be_alone or other.must_be_alone)
            and self.private_names.isdisjoint(other.private_names)
        )


def make_batches(sources):
    """Lists of sources that are likely to compile as one unit."""
    batches = []
    for source in sources:
        for batch in batches:
            if len(batch) < LARGEST_BATCH and all(map(source.can_join, batch)):
                batch.append(source)
                break
        else:
            batches.append([source])
    return batches


def joined_text(batch):
    """Source files are pasted, not included, since some checks look only at the main file.

    An #undef makes readability-duplicate-include forget the includes before it.
    """
    if batch[0].is_header:
        return "".join(f'#include "{header.path}"\n' for header in batch)
    return "#undef KEEL_NEXT_FILE\n".join(source.text for source in batch)
