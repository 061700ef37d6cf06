"""The README.md of an exported model. It names no path of the machine that trained it."""

import dataclasses

from twoaspect_jax.buckets import locate
from twoaspect_jax.labels import LABEL_NAMES, LABEL_TASKS, name_labels
from twoaspect_jax.reports.tables import TITLES, interval, markdown_table, number
from twoaspect_jax.weights import checkpoints, hub
from twoaspect_jax.weights.saved import RUN_RECORD, SavedModel, read_json

TAGS = {
    "expression": "facial-expression-recognition",
    "au": "action-units",
    "va": "valence-arousal",
}
CARD = """\
---
library_name: twoaspect-jax
tags: [{tags}, jax]
---

# A Two-Aspect model for facial affect

For each face in each frame, it gives what it was trained for: {outputs}.
The architecture is from Sun et al., arXiv 2207.11389.

    twoaspect predict THIS_MODEL video.mp4 --out video.csv

## Model

{settings}
## Validation

{validation}
## Use and limits

The outputs describe how a face looks, not what a person feels. Do not base decisions about people
on them. The terms of the training data bind these weights: state that data and its terms here
before you share them.
"""


def model_card(model: SavedModel, source: str) -> str:
    values = dataclasses.asdict(model.spec) | {"precision": model.precision}
    settings = [[name, str(value)] for name, value in values.items()]
    tasks = {
        task for name, task in zip(LABEL_NAMES, LABEL_TASKS, strict=True) if name in model.trained
    }
    return CARD.format(
        tags=", ".join(tag for task, tag in TAGS.items() if task in tasks),
        outputs=name_labels(model.trained),
        settings=markdown_table([["Setting", "Value"], *settings]),
        validation=_validation(source),
    )


def _validation(name: str) -> str:
    if hub.is_hub_id(name) or not ((source := locate(name)) / RUN_RECORD).exists():
        return "No scores came with these weights; `twoaspect evaluate` measures them.\n"
    scores = checkpoints.saved_scores(source)[checkpoints.best_step(source)]
    config = read_json(source / RUN_RECORD)["config"]
    shown = [name for name in TITLES if scores[name] is not None]
    rows = [[TITLES[n], number(scores[n]), interval(scores["interval_95"][n])] for n in shown]
    drawn = "" if config["data.root"] else " This model knows only drawn faces, not real ones."
    return (
        f"The best epoch, {scores['epoch']}, on {scores['rows']:,} rows of {scores['videos']:,} "
        f"videos.{drawn}\n\n{markdown_table([['', 'Value', '95% interval'], *rows])}"
    )
