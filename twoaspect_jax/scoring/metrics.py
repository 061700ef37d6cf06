"""The challenge's score: mean CCC of valence and arousal + expression F1 + AU F1.

Labels and predictions are both [rows, 15], with NaN for a missing label or an untrained output.
Every figure is a function of sums over rows, so sums are taken once for each video, and resampling
the videos is one matrix product.
"""

from typing import Any

import numpy as np

from twoaspect_jax.labels import (
    AU,
    AUS,
    EXPRESSION,
    EXPRESSIONS,
    LABEL_AU,
    LABEL_EXPRESSION,
    LABEL_NAMES,
    LABEL_VA,
    OUTPUT_LABELS,
    VA,
)

HEADLINE = ("score", "ccc_valence", "ccc_arousal", "f1_expression", "f1_au")
RESAMPLES = 1000
NO_VARIANCE = 1e-12

Sums = dict[str, np.ndarray]


def f1(hits: np.ndarray, claimed_and_actual: np.ndarray) -> np.ndarray:
    """0 for a class that never occurs."""
    return 2 * hits / np.maximum(claimed_and_actual, 1)


def score(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float | None]:
    """The headline figures. A task without labels or predictions is None, and adds nothing."""
    figures, _ = _by_output({n: s.sum(axis=0) for n, s in _terms(labels, predictions).items()})
    return {name: _plain(value) for name, value in _headline(figures, labels).items()}


def full_score(labels: np.ndarray, predictions: np.ndarray, videos: np.ndarray) -> dict[str, Any]:
    """The headline figures with their intervals, F1 by class, and the other protocols."""
    names, video_of = np.unique(videos, return_inverse=True)
    by_video: Sums = {}
    for name, terms in _terms(labels, predictions).items():
        by_video[name] = np.zeros((len(names), *terms.shape[1:]))
        np.add.at(by_video[name], video_of, terms)

    def weighted(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _by_output({name: np.tensordot(weights, sums, 1) for name, sums in by_video.items()})

    pooled, each = weighted(np.ones(len(names)))[0], _by_output(by_video)[0]
    shares = np.full(len(names), 1 / len(names))
    drawn, occurs = weighted(np.random.default_rng(0).multinomial(len(names), shares, RESAMPLES))
    # A resample that lacks a class says nothing of it, so the class keeps its figure over all rows.
    resampled = _headline(np.where(occurs, drawn, pooled), labels)
    complete = ~np.isnan(labels).any(axis=1)
    errors = np.abs(labels[:, LABEL_EXPRESSION] - predictions[:, LABEL_EXPRESSION])
    per_video = _known_mean(each[:, VA].T)
    return {
        **{name: _plain(value) for name, value in _headline(pooled, labels).items()},
        "accuracy_expression": _plain(_known_mean(1 - np.sign(errors))),
        "interval_95": {n: _interval(resampled[n]) if len(names) > 1 else None for n in HEADLINE},
        "f1_by_expression": dict(zip(EXPRESSIONS, map(_plain, pooled[EXPRESSION]), strict=True)),
        "f1_by_au": dict(zip(AUS, map(_plain, pooled[AU]), strict=True)),
        "complete_rows_only": score(labels[complete], predictions[complete]),
        "per_video_ccc": dict(zip(LABEL_NAMES[LABEL_VA], map(_plain, per_video), strict=True)),
        "rows": len(labels),
        "videos": len(names),
    }


def _terms(labels: np.ndarray, predictions: np.ndarray) -> Sums:
    """What each row adds to each sum, as [rows, sums, outputs]; zero where it is not scored."""
    known = ~np.isnan(labels) & ~np.isnan(predictions)
    x, y = predictions[:, LABEL_VA].astype(float), labels[:, LABEL_VA].astype(float)
    moments = np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], axis=1)

    column, classes = [LABEL_EXPRESSION], np.arange(len(EXPRESSIONS))
    claimed = np.hstack([predictions[:, column] == classes, predictions[:, LABEL_AU] > 0.5])
    actual = np.hstack([labels[:, column] == classes, labels[:, LABEL_AU] == 1])
    counts = np.stack([np.ones_like(actual), claimed & actual, claimed, actual], axis=1)
    return {
        "moments": np.where(known[:, None, LABEL_VA], moments, 0),
        "counts": counts & _for_outputs(known)[:, None, EXPRESSION.start :],
    }


def _by_output(sums: Sums) -> tuple[np.ndarray, np.ndarray]:
    """[..., 22]: each CCC or F1, NaN without rows; and whether its label varies or occurs."""
    count, *totals = np.moveaxis(sums["moments"], -2, 0)
    x, y, xx, yy, xy = np.array(totals) / np.where(count > 0, count, np.nan)
    spread = xx + yy - 2 * x * y  # var x + var y + (mean x - mean y)^2
    ccc = np.where(spread < NO_VARIANCE, 0, 2 * (xy - x * y) / np.maximum(spread, NO_VARIANCE))

    count, hits, claimed, actual = np.moveaxis(sums["counts"], -2, 0)
    classes = np.where(count > 0, f1(hits, claimed + actual), np.nan)
    occurs = np.concatenate([yy - y * y > NO_VARIANCE, actual > 0], axis=-1)
    return np.concatenate([ccc, classes], axis=-1), occurs


def _headline(figures: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    labelled = _for_outputs(~np.isnan(labels).all(axis=0))

    def task_mean(task: slice) -> np.ndarray:
        """In a task that is partly predicted, the rest earn 0: knowing less cannot score more."""
        counted = labelled[task] & ~np.isnan(figures[..., task]).all(axis=-1, keepdims=True)
        return _known_mean(np.where(counted, np.nan_to_num(figures[..., task]), np.nan))

    tasks = _, expression, au = np.array([task_mean(task) for task in (VA, EXPRESSION, AU)])
    total = np.where(np.isnan(tasks).all(axis=0), np.nan, np.nansum(tasks, axis=0))
    return dict(
        zip(HEADLINE, (total, figures[..., 0], figures[..., 1], expression, au), strict=True)
    )


def _for_outputs(by_label: np.ndarray) -> np.ndarray:
    """[..., 15] to [..., 22]."""
    return by_label[..., [LABEL_NAMES.index(name) for name in OUTPUT_LABELS]]


def _known_mean(values: np.ndarray) -> np.ndarray:
    """np.nanmean over the last axis, without its warning where nothing is known."""
    count = (~np.isnan(values)).sum(axis=-1)
    return np.nansum(values, axis=-1) / np.where(count > 0, count, np.nan)


def _interval(samples: np.ndarray) -> list[float] | None:
    known = samples[~np.isnan(samples)]
    return np.percentile(known, [2.5, 97.5]).tolist() if len(known) else None


def _plain(value: np.ndarray) -> float | None:
    return None if np.isnan(value) else float(value)
