"""Score a model on a data folder's validation rows."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from twoaspect_jax.commands import options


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
    from twoaspect_jax.scoring.metrics import full_score

    split = open_split(
        arguments.data, "validation", arguments.images, arguments.skip_missing_images
    )
    predictor = options.load_predictor(arguments)
    options.name_untrained(predictor)
    predictions = predict_rows(predictor, split)
    scores = full_score(split.rows.labels, predictions, split.rows.videos)
    print(json.dumps(scores, indent=2) if arguments.json else score_text(scores))
