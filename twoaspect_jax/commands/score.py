"""Score anyone's predictions against labels. Rows are matched by image."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from twoaspect_jax.commands import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("labels", type=Path, metavar="LABELS", help="an annotation file")
    parser.add_argument("predictions", type=Path, metavar="PREDICTIONS", help="in the same format")
    options.add_json(parser)


def run(arguments: Namespace) -> None:
    from twoaspect_jax.data.annotations import read_rows
    from twoaspect_jax.reports.tables import score_text
    from twoaspect_jax.scoring.metrics import full_score
    from twoaspect_jax.scoring.submissions import match_predictions

    labels = read_rows(arguments.labels)
    offered = read_rows(arguments.predictions, "predictions", labels.label_set)
    predictions = match_predictions(labels, offered)
    scores = full_score(labels.labels, predictions, labels.videos, labels.label_set)
    print(json.dumps(scores, indent=2) if arguments.json else score_text(scores))
