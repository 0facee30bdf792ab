"""The `torchkeel` command."""

import argparse
import sys
from collections.abc import Sequence

import torchkeel
from torchkeel.cli import bench, cache, demo, doctor, env, prune, topology
from torchkeel.cli.common import CommandError

USAGE_ERROR = 2  # As argparse exits.
INTERRUPTED = 130  # As a shell reports SIGINT.


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchkeel", description=torchkeel.__doc__)
    parser.add_argument("--version", action="version", version=torchkeel.__version__)
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in demo, prune, bench, doctor, topology, env, cache:
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except CommandError as error:
        print(f"torchkeel {arguments.command}: {error}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED
    return status
