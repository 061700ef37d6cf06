"""Facial affect with the Two-Aspect model. To train one: python -m twoaspect_jax.main --help."""

import argparse

from twoaspect_jax.commands import check, evaluate, export, predict, report, score, submit
from twoaspect_jax.errors import command_line

# Each has add_arguments and run, and imports anything heavy inside run.
COMMANDS = (check, evaluate, score, submit, predict, report, export)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("twoaspect", description=__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    with command_line():
        arguments.run(arguments)
