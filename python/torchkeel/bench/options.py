"""How a benchmark declares its command line: each flag is a field of a dataclass."""

import dataclasses
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

_Settings = TypeVar("_Settings")


class UsageError(ValueError):
    """The options ask for something that cannot be run."""


class Option(NamedTuple):
    meaning: str
    default: Any = None  # With False the flag takes no value, and with a tuple it takes several.
    cpu: Any = None  # The default on the CPU, if it has another.
    kind: Collection[str] | Callable[[str], object] | None = None  # By default, a positive integer.
    flag: str | None = None  # If it is not the field's name.


class Pattern(NamedTuple):
    """Reads a value such as a shape, whose `expression` has an N for each positive integer."""

    form: str
    example: str
    expression: str

    def __call__(self, text: str) -> tuple[int | str, ...]:
        if not (match := re.fullmatch(self.expression.replace("N", r"([1-9]\d*)"), text, re.I)):
            raise ArgumentTypeError(f"must be {self.form}, such as {self.example}, got {text!r}")
        return tuple(int(part) if part.isdigit() else part.upper() for part in match.groups())


def option(*arguments: Any, **keywords: Any) -> Any:
    """A field that an `Option` with these arguments sets."""
    declared = Option(*arguments, **keywords)
    return dataclasses.field(default=declared.default, metadata={"option": declared})


def options_of(settings: Any) -> dict[str, Option]:
    return {x.name: x.metadata["option"] for x in dataclasses.fields(settings) if x.metadata}


def with_defaults(settings: Callable[..., _Settings], device: str, **given: Any) -> _Settings:
    on_cpu = {name: x.cpu for name, x in options_of(settings).items() if x.cpu and device == "cpu"}
    return settings(device, **on_cpu | given)


def folder(text: str) -> str:
    if not (path := Path(text).expanduser()).is_dir():
        raise ArgumentTypeError(f"there is no folder {path}")
    return str(path.absolute())


def require_on_cpu(flag: str, names: Iterable[str], on_cpu: Collection[str]) -> None:
    if others := " ".join(name for name in names if name not in on_cpu):
        raise UsageError(f"{flag} {others} needs a GPU. The CPU has {', '.join(on_cpu)}")
