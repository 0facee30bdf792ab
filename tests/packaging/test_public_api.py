"""Every call that public_api.txt allows still works. Additions need no change to it."""

import ast

import pytest
import torch
from public_api import PINNED, command_entries, operator_entries, python_entries

from torchkeel import cli

ENTRIES = [line for line in PINNED.read_text().splitlines() if not line.startswith("#")]


def parameters_of(entry):
    """The positional ones, the keyword-only ones, each as name -> default, and the whole."""
    parsed = ast.parse(f"def f({entry.partition('(')[2]}: pass").body[0].args
    positional = parsed.posonlyargs + parsed.args
    defaults = [None] * (len(positional) - len(parsed.defaults)) + parsed.defaults

    def table(names, values):
        return {n.arg: v and ast.unparse(v) for n, v in zip(names, values, strict=True)}

    return table(positional, defaults), table(parsed.kwonlyargs, parsed.kw_defaults), parsed


def takes_the_same_calls(new, old):
    new_positional, new_keywords, new_whole = parameters_of(new)
    old_positional, old_keywords, old_whole = parameters_of(old)
    before, after = old_positional | old_keywords, new_positional | new_keywords
    return (
        list(new_positional)[: len(old_positional)] == list(old_positional)
        and all(
            name in after and default in (None, after[name]) for name, default in before.items()
        )
        and all(after[name] is not None for name in after.keys() - before.keys())
        and len(new_whole.posonlyargs) <= len(old_whole.posonlyargs)
        and (not old_whole.vararg or (new_whole.vararg and new_positional == old_positional))
        and (not old_whole.kwarg or new_whole.kwarg)
    )


def keeps(new, old):
    if new == old or new.partition("(")[0] != old.partition("(")[0]:
        return new == old
    if not old.startswith("operator "):
        return "(" in new and "(" in old and takes_the_same_calls(new, old)
    schemas = [torch._C.parse_schema(entry.removeprefix("operator ")) for entry in (new, old)]
    return schemas[0].is_backward_compatible_with(schemas[1])


def assert_kept(pinned, current):
    current = list(current)
    assert pinned
    assert [old for old in pinned if not any(keeps(new, old) for new in current)] == []


def test_operator_schemas_are_kept():
    assert_kept([entry for entry in ENTRIES if entry.startswith("operator ")], operator_entries())


def test_commands_and_flags_are_kept():
    pinned = [entry for entry in ENTRIES if entry.startswith("command ")]
    assert_kept(pinned, command_entries(cli.make_parser()))


@pytest.mark.parametrize("module", [entry[7:] for entry in ENTRIES if entry.startswith("module ")])
def test_python_signatures_are_kept(module):
    if module.startswith("torchkeel.integrations."):
        pytest.importorskip(module.rpartition(".")[2])  # The library that it serves.
    following = ENTRIES[ENTRIES.index(f"module {module}") + 1 :]
    end = next(index for index, entry in enumerate(following) if not entry.startswith("python "))
    assert_kept(following[:end], python_entries(module))


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("python f(a, *, b=1)", "python f(a, c=2, *, b=1, d=3)", True),
        ("python f(a, *, b=1)", "python f(a=0, b=1)", True),
        ("python f(a, b=1)", "python f(a, c=2, b=1)", False),
        ("python f(a, b=1)", "python f(a, *, b=1)", False),
        ("python f(a, b=1)", "python f(a, b=2)", False),
        ("python f(a, b=1)", "python f(a, b)", False),
        ("python f(a)", "python f(b)", False),
        ("python f(a)", "python f(a, /)", False),
        ("python f(a)", "python f(a, *, b)", False),
        ("python f(a)", "python g(a)", False),
        ("python f(*a)", "python f(b=1, *a)", False),
        ("python f(**a)", "python f()", False),
        ("operator k::f(Tensor a) -> Tensor", "operator k::f(Tensor a, int b=1) -> Tensor", True),
        ("operator k::f(Tensor a) -> Tensor", "operator k::f(Tensor a, int b) -> Tensor", False),
        ("operator k::f(Tensor a) -> Tensor", "operator k::f(Tensor a) -> Tensor[]", False),
        ("command k --steps VALUE", "command k --steps", False),
    ],
)
def test_only_additions_count_as_compatible(old, new, is_kept):
    assert bool(keeps(new, old)) == is_kept
