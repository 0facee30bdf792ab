"""Time the operators beside their peers, after checking both. With no family, all of them."""

import argparse
import functools

from torchkeel.cli.bench import attention, everything, jpeg, models, rnn, shared, sparse

FAMILIES = {"attention": attention, "sparse": sparse, "jpeg": jpeg, "rnn": rnn, "models": models}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=everything.run)
    shared.add_arguments(parser, everything.OPTIONS, {})
    shared_options = vars(parser.parse_args([]))
    families = parser.add_subparsers(title="families", dest="family")
    for name, module in FAMILIES.items():
        subparser = families.add_parser(name, help=module.__doc__)
        shared.add_arguments(subparser, module.FAMILY.options, module.FAMILY.references)
        # A default here would overwrite an option that was given before the family's name.
        for action in subparser._actions:
            if action.dest in shared_options:
                action.default = argparse.SUPPRESS
        subparser.set_defaults(run=functools.partial(shared.run_family, module.FAMILY))
