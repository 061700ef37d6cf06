"""Score a model on a data folder's validation rows."""

import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from twoaspect_jax.commands import options
from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import TASKS, LabelSet, match_names

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    options.add_models(parser)
    parser.add_argument("--data", type=Path, required=True, help="a folder laid out as s-Aff-Wild2")
    options.add_images(parser, "a further folder of images; may be repeated")
    parser.add_argument(
        "--skip-missing-images", action="store_true", help="leave out rows that have no image"
    )
    options.add_json(parser)


def run(arguments: Namespace) -> None:
    from twoaspect_jax.data.folder import open_split
    from twoaspect_jax.inference.rows import predict_rows
    from twoaspect_jax.reports.tables import score_text

    split = open_split(
        arguments.data, "validation", arguments.images, arguments.skip_missing_images
    )
    predictor = options.make_predictor(options.load_models(arguments.models), arguments)
    options.name_untrained(predictor)
    _compare_labels(predictor.label_set, split.rows.label_set, arguments.data)
    scores = predict_rows(predictor, split).scores()
    print(json.dumps(scores, indent=2) if arguments.json else score_text(scores))


def _compare_labels(of_model: LabelSet, of_data: LabelSet, data: Path) -> None:
    shared: list[str] = []
    unknown: list[str] = []
    for task in TASKS:
        matches = match_names(of_data.names_of(task), of_model.names_of(task))
        for place, name in enumerate(of_data.names_of(task)):
            if place in matches:
                shared.append(name)
            else:
                unknown.append(name)
    if not shared:
        outputs = ", ".join(name for task in TASKS for name in of_model.names_of(task))
        raise UserError(f"No label in {data} has the name of one of the model's: {outputs}.")
    if unknown:
        log.info("The model has no output for these, which earn nothing: %s.", ", ".join(unknown))
