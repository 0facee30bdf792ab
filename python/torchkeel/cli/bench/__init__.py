"""Time the operators beside their peers, after checking both. With no family, all of them."""

import argparse
import functools
import time
from typing import Any

from torchkeel.bench import attention, jpeg, models, report, rnn, sparse
from torchkeel.bench.harness import Family, Harness
from torchkeel.bench.options import UsageError, options_of, with_defaults
from torchkeel.cli import common
from torchkeel.cli.bench import everything, tables
from torchkeel.image import decode_jpeg

FAMILIES: dict[str, type[Family]] = {
    "attention": attention.Attention,
    "sparse": sparse.Sparse,
    "jpeg": jpeg.Jpeg,
    "rnn": rnn.Recurrent,
    "models": models.Models,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    _add_options(parser, everything.Everything)
    families = parser.add_subparsers(title="families", dest="family")
    for name, family in FAMILIES.items():
        subparser = families.add_parser(name, help=family.__doc__)
        _add_options(subparser, family)
        for action in subparser._actions:  # A default would overwrite a flag before the name.
            action.default = argparse.SUPPRESS if action.option_strings else None


def _add_options(parser: argparse.ArgumentParser, settings: type) -> None:
    def shown(value: Any, gap: str = " ") -> str:
        return gap.join(shown(x, "x") for x in value) if isinstance(value, tuple) else str(value)

    common.add_common_arguments(parser)
    for name, option in (options_of(Harness) | options_of(settings)).items():
        flag, text = option.flag or f"--{name.replace('_', '-')}", option.meaning
        keywords: common.Json = {"dest": name} if flag.startswith("-") else {"nargs": "?"}
        if isinstance(option.default, tuple):
            keywords |= {"nargs": "+", "action": "extend"}
        if option.default is False:
            keywords["action"] = "store_true"
        elif option.kind and not callable(option.kind):
            keywords |= {"choices": option.kind, "metavar": "NAME"}
            text += f", of: {', '.join(option.kind)}"
        else:
            form = getattr(option.kind, "form", "FOLDER") if option.kind else "N"
            keywords |= {"type": option.kind or common.positive_int, "metavar": form}
            on_cpu = f" on a GPU, {shown(option.cpu)} on the CPU" if option.cpu else ""
            text += f" (default: {shown(option.default)}{on_cpu})" if option.default else ""
        parser.add_argument(flag, help=text, **keywords)


def _given(settings: type, arguments: argparse.Namespace) -> common.Json:
    given = {name: x for name in options_of(settings) if (x := getattr(arguments, name, None))}
    return {k: tuple(dict.fromkeys(x)) if isinstance(x, list) else x for k, x in given.items()}


def run(arguments: argparse.Namespace) -> int:
    def try_jpeg() -> None:  # The decoder also runs on GPUs that attention does not.
        decode_jpeg([], device="cuda")

    def log(line: str) -> None:
        console.print(f"{time.monotonic() - harness.began:4.0f} s  {line}")

    try_gpu = try_jpeg if arguments.family == "jpeg" else common.try_attention
    device, _ = common.choose_device(arguments.device, try_gpu)
    console, parts = common.make_console(stderr=True), _given(everything.Everything, arguments)
    try:
        with Harness(device, log, **_given(Harness, arguments)) as harness:
            if arguments.family is None:
                return everything.Everything(**parts).run(harness, arguments)
            if parts:
                raise UsageError(f"--part and --pictures do not go with `bench {arguments.family}`")
            family = FAMILIES[arguments.family]
            given = _given(family, arguments) | {"peers": not harness.no_peers}
            settings = with_defaults(family, device, **given)
            measured = {**report.environment(device), "settings": vars(settings)}
            measured |= settings.measure(harness)
    except UsageError as error:
        raise common.CommandError(error) from error
    measured["problems"] = list(report.lines("problem", harness.results, harness.probes))
    measured["seconds"] = time.monotonic() - harness.began
    common.emit(measured, arguments, functools.partial(tables.render, family.HEADING, harness))
    return 1 if measured["problems"] else 0
