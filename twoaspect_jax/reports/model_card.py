"""The README.md of an exported model. It names no path of the machine that trained it."""

import re

from twoaspect_jax.buckets import locate
from twoaspect_jax.model.backbones.registry import is_users_own
from twoaspect_jax.reports.tables import TITLES, interval, markdown_table, number
from twoaspect_jax.weights import checkpoints, hub, named
from twoaspect_jax.weights.saved import SavedModel
from twoaspect_jax.workdir import RUN_RECORD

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

For each face in each frame, it gives what it was trained for: {outputs}.{origin}
The architecture is from Sun et al., arXiv 2207.11389.

    twoaspect predict THIS_MODEL video.mp4 --out video.csv{code}

## Labels

{labels}
## Model

{settings}
## Validation

{validation}
## Use and limits

The outputs describe how a face looks, not what a person feels. Do not base decisions about people
on them. The terms of the training data bind these weights: state that data and its terms here
before you share them.
"""
DRAWN = " This model knows only drawn faces, not real ones."
OWN_CODE = """ --code FILE.py

Its backbone, {}, is not built in. FILE.py is the code that registers it, which loading this folder
never runs by itself. Say here where to get that file."""


def model_card(model: SavedModel, source: str) -> str:
    spec, label_set = model.spec, model.spec.label_set
    values = spec.settings() | {"mean": spec.mean, "std": spec.std, "precision": model.precision}
    settings = [[name, _as_text(value)] for name, value in values.items()]
    tasks = {label_set.label_tasks[label] for label in model.trained}
    return CARD.format(
        tags=", ".join(tag for task, tag in TAGS.items() if task in tasks),
        outputs=_as_text(label_set.in_words(model.trained)),
        origin=DRAWN * model.drawn + f"\n{named.TERMS}" * (model.crop == "box"),
        code=OWN_CODE.format(_as_text(spec.backbone)) if is_users_own(spec.backbone) else "",
        labels=_labels(model),
        settings=markdown_table([["Setting", "Value"], *settings]),
        validation=_validation(source),
    )


def _labels(model: SavedModel) -> str:
    label_set, trained = model.spec.label_set, model.trained
    lists = {
        "From -1 to 1": [name for name in label_set.names_of("va") if name in trained],
        "Expressions": label_set.expressions if "expression" in trained else (),
        "Action units": [name for name in label_set.action_units if name in trained],
    }
    lines = [f"- {title}: {', '.join(names)}\n" for title, names in lists.items() if names]
    return _as_text("".join(lines))


def _as_text(value: object) -> str:
    """A user's own names must not turn into links or HTML."""
    return re.sub(r"[\\`*<>\[\]|&$~]|\b_|_\b", r"\\\g<0>", str(value))


def _validation(name: str) -> str:
    if hub.is_hub_id(name) or not ((source := locate(name)) / RUN_RECORD).exists():
        return "No scores came with these weights; `twoaspect evaluate` measures them.\n"
    scores = checkpoints.saved_scores(source)[checkpoints.best_step(source)]
    shown = [name for name in TITLES if scores[name] is not None]
    rows = [[TITLES[n], number(scores[n]), interval(scores["interval_95"][n])] for n in shown]
    return (
        f"The best epoch, {scores['epoch']}, on {scores['rows']:,} rows of {scores['videos']:,} "
        f"videos.\n\n{markdown_table([['', 'Value', '95% interval'], *rows])}"
    )
