"""Facial affect with the Two-Aspect model: action units, expressions, valence and arousal."""

import sys
from argparse import ArgumentParser

import twoaspect_jax
from twoaspect_jax.commands import (
    check,
    convert,
    evaluate,
    export,
    import_,
    options,
    predict,
    report,
    score,
    submit,
    train,
)
from twoaspect_jax.errors import command_line
from twoaspect_jax.memory import restart_with_huge_pages

# Each has add_arguments and run, and imports anything heavy inside run.
COMMANDS = (import_, check, evaluate, score, submit, predict, report, export, convert)
RUN_A_MODEL = {"train", "evaluate", "submit", "predict", "report"}


def launch() -> None:
    """The `twoaspect` program. Unlike main(), it owns its process."""
    if RUN_A_MODEL.intersection(sys.argv[1:2]):
        restart_with_huge_pages()
    main()


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    with command_line():
        if argv[:1] == ["train"]:
            train.main(argv[1:])
        else:
            arguments = _parser().parse_args(argv)
            options.run_code(arguments)
            arguments.run(arguments)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("twoaspect", description=__doc__)
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {twoaspect_jax.__version__}"
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    subparsers.add_parser("train", help=train.__doc__)
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2].removesuffix("_")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
