"""Lists the public API, an entry a line. Run as a program, it writes public_api.txt again."""

import argparse
import enum
import importlib
import inspect
import pkgutil
from pathlib import Path

import torch

import torchkeel
from torchkeel import cli

PINNED = Path(__file__).with_suffix(".txt")
HEADING = "# What later releases must keep working. `make pin-api` writes this file.\n"
PRIVATE = {"bench", "cli", "demo", "testing", "libtorchkeel"}  # For the command and the tests.


def module_names(package=torchkeel.__name__, folders=torchkeel.__path__):
    """Found without importing, since an integration needs the library that it serves."""
    for module in pkgutil.iter_modules(folders):
        if not module.name.startswith("_") and module.name not in PRIVATE:
            name = f"{package}.{module.name}"
            yield name
            yield from module_names(name, [str(Path(module.module_finder.path, module.name))])


class Spelled(str):
    __repr__ = str.__str__


def spell_default(value):
    if value is inspect.Parameter.empty:
        return value
    if isinstance(value, enum.Enum):
        return Spelled(f"{type(value).__name__}.{value.name}")
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return value
    if type(value) is tuple:
        return tuple(map(spell_default, value))
    return Spelled(getattr(value, "__name__", "..."))


def spell_call(name, function):
    """Without annotations, which no caller depends on."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=spell_default(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
    ]
    return f"python {name}{inspect.Signature(parameters)}"


def class_entries(name, cls):
    if issubclass(cls, BaseException):
        yield f"python {name} is a {cls.__base__.__name__}"
    elif issubclass(cls, enum.Enum | dict):
        yield f"python {name}"
    else:
        yield spell_call(name, cls)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("torchkeel")]
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    for member in sorted(member for member in members if not member.startswith("_")):
        value = getattr(cls, member, None)
        if inspect.isfunction(value) or inspect.ismethod(value):
            yield spell_call(f"{name}.{member}", value)
        else:
            yield f"python {name}.{member}"


def python_entries(module_name):
    module = importlib.import_module(module_name)
    for member in sorted(getattr(module, "__all__", ())):
        name, value = f"{module_name}.{member}", getattr(module, member)
        if inspect.isclass(value):
            yield from class_entries(name, value)
        elif inspect.isroutine(value):
            yield spell_call(name, value)
        else:
            yield f"python {name}"


def operator_entries():
    """Those that exported programs name. The others are between the package and its extension."""
    for family in "attention", "flash_attn", "image", "rnn", "sparse":
        getattr(torchkeel, family)
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        if name.startswith("torchkeel::") and not name.startswith("torchkeel::_"):
            operator, _, overload = name.partition(".")
            yield f"operator {torch._C._get_schema(operator, overload)}"


def command_entries(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield f"command {command.prog}"
                yield from command_entries(command)
        elif not isinstance(action, argparse._HelpAction):
            values = action.choices or ["" if action.nargs == 0 else "VALUE"]
            for flag in action.option_strings or [f"<{action.dest}>"]:
                yield from (f"command {parser.prog} {flag} {value}".strip() for value in values)


def all_entries():
    yield from operator_entries()
    for name in torchkeel.__name__, *module_names():
        if entries := list(python_entries(name)):
            yield from (f"module {name}", *entries)
    yield from command_entries(cli.make_parser())


if __name__ == "__main__":
    PINNED.write_text(HEADING + "".join(f"{entry}\n" for entry in all_entries()))
