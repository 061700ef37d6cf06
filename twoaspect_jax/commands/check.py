"""Count what a data folder holds, and list every problem in it."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from twoaspect_jax.commands import options
from twoaspect_jax.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder laid out as s-Aff-Wild2")
    options.add_images(parser, "a further folder of images; may be repeated")
    options.add_json(parser)


def run(arguments: Namespace) -> None:
    from twoaspect_jax.data.survey import survey
    from twoaspect_jax.reports.tables import survey_text

    found = survey(arguments.data, arguments.images)
    print(json.dumps(found, indent=2) if arguments.json else survey_text(found))
    if count := len(found["problems"]):
        noun = "problem" if count == 1 else "problems"
        raise UserError(f"{arguments.data} has {count:,} {noun}.")
