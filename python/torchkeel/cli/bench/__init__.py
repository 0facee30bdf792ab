"""Time an operator beside its peers, after checking both."""

import argparse

from torchkeel.cli.bench import attention, jpeg, rnn, sparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    families = parser.add_subparsers(title="operators", dest="family", required=True)
    for name, family in ("attention", attention), ("sparse", sparse), ("jpeg", jpeg), ("rnn", rnn):
        family.add_arguments(families.add_parser(name, help=family.__doc__))
