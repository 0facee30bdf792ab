"""Time the operators beside their peers, after checking both. With no family, all of them."""

import argparse

from torchkeel.cli.bench import attention, everything, jpeg, rnn, sparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    everything.add_arguments(parser)
    shared_options = vars(parser.parse_args([]))
    families = parser.add_subparsers(title="families", dest="family")
    for name, family in ("attention", attention), ("sparse", sparse), ("jpeg", jpeg), ("rnn", rnn):
        subparser = families.add_parser(name, help=family.__doc__)
        family.add_arguments(subparser)
        # A default here would overwrite an option that was given before the family's name.
        for action in subparser._actions:
            if action.dest in shared_options:
                action.default = argparse.SUPPRESS
