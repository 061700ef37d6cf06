"""The challenge's score: mean CCC of valence and arousal + expression F1 + AU F1.

Labels and predictions are both [rows, labels], with NaN for a missing label or an untrained output.
Every figure is a function of sums over rows, so sums are taken once for each video, and resampling
the videos is one matrix product.
"""

from typing import Any

import numpy as np

from twoaspect_jax.labels import CHALLENGE, TASKS, VA_NAMES, LabelSet

HEADLINE = ("score", "ccc_valence", "ccc_arousal", "f1_expression", "f1_au")
RESAMPLES = 1000
NO_VARIANCE = 1e-12

Sums = dict[str, np.ndarray]


def f1(hits: np.ndarray, claimed_and_actual: np.ndarray) -> np.ndarray:
    """0 for a class that never occurs."""
    return 2 * hits / np.maximum(claimed_and_actual, 1)


def score(
    labels: np.ndarray, predictions: np.ndarray, label_set: LabelSet = CHALLENGE
) -> dict[str, float | None]:
    """The headline figures. A task without labels or predictions is None, and adds nothing."""
    terms = _terms(labels, predictions, label_set)
    figures, _ = _by_output({name: by_row.sum(axis=0) for name, by_row in terms.items()})
    return {name: _plain(value) for name, value in _headline(figures, labels, label_set).items()}


def full_score(
    labels: np.ndarray, predictions: np.ndarray, videos: np.ndarray, label_set: LabelSet = CHALLENGE
) -> dict[str, Any]:
    """The headline figures with their intervals, F1 by class, and the other protocols."""
    names, video_of = np.unique(videos, return_inverse=True)
    order = np.argsort(video_of, kind="stable")
    groups = np.split(order, np.cumsum(np.bincount(video_of))[:-1])
    by_video: Sums = {
        name: np.array([terms[rows].sum(axis=0) for rows in groups], float)
        for name, terms in _terms(labels, predictions, label_set).items()
    }

    def weighted(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _by_output({name: np.tensordot(weights, sums, 1) for name, sums in by_video.items()})

    def by_name(figures: np.ndarray, task: str) -> dict[str, float | None]:
        values = figures[label_set.output_slices[task]]
        return dict(zip(label_set.names_of(task), map(_plain, values), strict=True))

    pooled, _ = weighted(np.ones(len(names)))
    of_each_video, _ = _by_output(by_video)
    chances = np.full(len(names), 1 / len(names))
    drawn, occurs = weighted(np.random.default_rng(0).multinomial(len(names), chances, RESAMPLES))
    # A resample that lacks a class says nothing of it, so the class keeps its figure over all rows.
    resampled = _headline(np.where(occurs, drawn, pooled), labels, label_set)
    complete = ~np.isnan(labels).any(axis=1)
    expression = label_set.label_slices["expression"]
    # Annotated, or mypy spends minutes on NumPy's nested overloads.
    difference: np.ndarray = labels[:, expression] - predictions[:, expression]
    wrong = np.sign(np.abs(difference))  # NaN if unknown
    return {
        **{name: _plain(value) for name, value in _headline(pooled, labels, label_set).items()},
        "accuracy_expression": _plain(_known_mean(1 - wrong.ravel())),
        "interval_95": {n: _interval(resampled[n]) if len(names) > 1 else None for n in HEADLINE},
        "f1_by_expression": by_name(pooled, "expression"),
        "f1_by_au": by_name(pooled, "au"),
        "complete_rows_only": score(labels[complete], predictions[complete], label_set),
        "per_video_ccc": dict.fromkeys(VA_NAMES) | by_name(_known_mean(of_each_video.T), "va"),
        "rows": len(labels),
        "videos": len(names),
    }


def _terms(labels: np.ndarray, predictions: np.ndarray, label_set: LabelSet) -> Sums:
    """What each row adds to each sum, as [rows, sums, outputs]; zero where it is not scored."""
    va, expression, au = (label_set.label_slices[task] for task in TASKS)
    known = ~np.isnan(labels) & ~np.isnan(predictions)
    x, y = predictions[:, va].astype(float), labels[:, va].astype(float)
    moments = np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], axis=1)

    classes = np.arange(len(label_set.expressions))
    claimed = np.hstack([predictions[:, expression] == classes, predictions[:, au] > 0.5])
    actual = np.hstack([labels[:, expression] == classes, labels[:, au] == 1])
    counts = np.stack([np.ones_like(actual), claimed & actual, claimed, actual], axis=1)
    return {
        "moments": np.where(known[:, None, va], moments, 0),
        "counts": counts & _for_outputs(known, label_set)[:, None, va.stop :],
    }


def _by_output(sums: Sums) -> tuple[np.ndarray, np.ndarray]:
    """[..., outputs]: each CCC or F1, NaN without rows; and whether its label varies or occurs."""
    count, *totals = np.moveaxis(sums["moments"], -2, 0)
    x, y, xx, yy, xy = np.array(totals) / np.where(count > 0, count, np.nan)
    spread = xx + yy - 2 * x * y  # var x + var y + (mean x - mean y)^2
    ccc = np.where(spread < NO_VARIANCE, 0, 2 * (xy - x * y) / np.maximum(spread, NO_VARIANCE))

    count, hits, claimed, actual = np.moveaxis(sums["counts"], -2, 0)
    classes = np.where(count > 0, f1(hits, claimed + actual), np.nan)
    occurs = np.concatenate([yy - y * y > NO_VARIANCE, actual > 0], axis=-1)
    return np.concatenate([ccc, classes], axis=-1), occurs


def _headline(
    figures: np.ndarray, labels: np.ndarray, label_set: LabelSet
) -> dict[str, np.ndarray]:
    labelled = _for_outputs(~np.isnan(labels).all(axis=0), label_set)

    def task_mean(outputs: slice) -> np.ndarray:
        """In a task that is partly predicted, the rest earn 0: knowing less cannot score more."""
        predicted = ~np.isnan(figures[..., outputs]).all(axis=-1, keepdims=True)
        earned = np.nan_to_num(figures[..., outputs])
        return _known_mean(np.where(labelled[outputs] & predicted, earned, np.nan))

    means = np.array([task_mean(label_set.output_slices[task]) for task in TASKS])
    total = np.where(np.isnan(means).all(axis=0), np.nan, np.nansum(means, axis=0))
    va, expression, au = means
    valence, arousal = (figures[..., 0], figures[..., 1]) if label_set.valence_arousal else (va, va)
    return dict(zip(HEADLINE, (total, valence, arousal, expression, au), strict=True))


def _for_outputs(by_label: np.ndarray, label_set: LabelSet) -> np.ndarray:
    """[..., labels] to [..., outputs]."""
    return by_label[..., [label_set.label_names.index(name) for name in label_set.output_labels]]


def _known_mean(values: np.ndarray) -> np.ndarray:
    """np.nanmean over the last axis, without its warning where nothing is known."""
    count = (~np.isnan(values)).sum(axis=-1)
    return np.nansum(values, axis=-1) / np.where(count > 0, count, np.nan)


def _interval(samples: np.ndarray) -> list[float] | None:
    known = samples[~np.isnan(samples)]
    return np.percentile(known, [2.5, 97.5]).tolist() if len(known) else None


def _plain(value: np.ndarray) -> float | None:
    return None if np.isnan(value) else float(value)
