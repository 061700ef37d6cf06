"""The challenge's score: mean CCC of valence and arousal + expression F1 + AU F1.

Labels and predictions are both [rows, 15]. Every figure is a function of sums over rows, so sums
are taken once for each video, and resampling the videos is one matrix product.
"""

from typing import Any

import numpy as np

from twoaspect_jax.labels import AUS, EXPRESSIONS, LABEL_AU, LABEL_EXPRESSION, LABEL_VA

HEADLINE = ("score", "ccc_valence", "ccc_arousal", "f1_expression", "f1_au")
RESAMPLES = 1000

Sums = dict[str, np.ndarray]


def f1(hits: np.ndarray, claimed_and_actual: np.ndarray) -> np.ndarray:
    """0 for a class that never occurs."""
    return 2 * hits / np.maximum(claimed_and_actual, 1)


def score(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float | None]:
    """The headline figures. A task without labels is None and adds nothing."""
    figures = _figures({name: s.sum(axis=0) for name, s in _terms(labels, predictions).items()})
    return {name: _plain(figures[name]) for name in HEADLINE}


def full_score(labels: np.ndarray, predictions: np.ndarray, videos: np.ndarray) -> dict[str, Any]:
    """The headline figures with their intervals, F1 by class, and the other protocols."""
    names, video_of = np.unique(videos, return_inverse=True)
    by_video: Sums = {}
    for name, terms in _terms(labels, predictions).items():
        by_video[name] = np.zeros((len(names), *terms.shape[1:]))
        np.add.at(by_video[name], video_of, terms)

    def weighted(weights: np.ndarray) -> Sums:
        return _figures({name: np.tensordot(weights, sums, 1) for name, sums in by_video.items()})

    pooled, each = weighted(np.ones(len(names))), _figures(by_video)
    shares = np.full(len(names), 1 / len(names))
    resampled = weighted(np.random.default_rng(0).multinomial(len(names), shares, RESAMPLES))
    # A resample that happens to lack a task says nothing about the total.
    for name in HEADLINE[1:]:
        resampled["score"][np.isnan(resampled[name]) & ~np.isnan(pooled[name])] = np.nan
    complete = ~np.isnan(labels).any(axis=1)
    errors = np.abs(labels[:, LABEL_EXPRESSION] - predictions[:, LABEL_EXPRESSION])
    return {
        **{name: _plain(pooled[name]) for name in HEADLINE},
        "accuracy_expression": _plain(_known_mean(1 - np.sign(errors))),
        "interval_95": {n: _interval(resampled[n]) if len(names) > 1 else None for n in HEADLINE},
        "f1_by_expression": dict(zip(EXPRESSIONS, map(_plain, pooled["classes"]), strict=True)),
        "f1_by_au": dict(zip(AUS, map(_plain, pooled["aus"]), strict=True)),
        "complete_rows_only": score(labels[complete], predictions[complete]),
        "per_video_ccc": {n: _plain(_known_mean(each[f"ccc_{n}"])) for n in ("valence", "arousal")},
        "rows": len(labels),
        "videos": len(names),
    }


def _terms(labels: np.ndarray, predictions: np.ndarray) -> Sums:
    """What each row adds to each sum, as [rows, sums, outputs]; zero where it has no label."""
    known = ~np.isnan(labels)
    x, y = predictions[:, LABEL_VA].astype(float), labels[:, LABEL_VA].astype(float)
    moments = np.stack([np.ones_like(x), x, y, x * x + y * y, x * y], axis=1)

    def counts(claimed: np.ndarray, actual: np.ndarray, known: np.ndarray) -> np.ndarray:
        terms = np.ones_like(actual), claimed & actual, claimed.astype(np.int8) + actual
        return np.stack(terms, axis=1) * known[:, None]

    column, classes = [LABEL_EXPRESSION], np.arange(len(EXPRESSIONS))
    claimed, actual = predictions[:, column] == classes, labels[:, column] == classes
    return {
        "va": np.where(known[:, None, LABEL_VA], moments, 0),
        "expression": counts(claimed, actual, known[:, column]),
        "au": counts(predictions[:, LABEL_AU] > 0.5, labels[:, LABEL_AU] == 1, known[:, LABEL_AU]),
    }


def _figures(sums: Sums) -> Sums:
    """From sums with any leading axes. NaN marks a figure without labels."""
    count, *totals = np.moveaxis(sums["va"], -2, 0)
    x, y, squares, products = np.array(totals) / np.where(count > 0, count, np.nan)
    spread = squares - 2 * x * y  # var x + var y + (mean x - mean y)^2
    ccc = np.where(spread < 1e-12, 0, 2 * (products - x * y) / np.maximum(spread, 1e-12))

    def class_f1(sums: np.ndarray) -> np.ndarray:
        count, hits, claimed_and_actual = np.moveaxis(sums, -2, 0)
        return np.where(count > 0, f1(hits, claimed_and_actual), np.nan)

    classes, aus = class_f1(sums["expression"]), class_f1(sums["au"])
    tasks = np.stack([_known_mean(ccc), _known_mean(classes), _known_mean(aus)], axis=-1)
    total = np.where(np.isnan(tasks).all(axis=-1), np.nan, np.nansum(tasks, axis=-1))
    headline = total, ccc[..., 0], ccc[..., 1], tasks[..., 1], tasks[..., 2]
    return dict(zip(HEADLINE, headline, strict=True)) | {"classes": classes, "aus": aus}


def _known_mean(values: np.ndarray) -> np.ndarray:
    """np.nanmean over the last axis, without its warning where nothing is known."""
    count = (~np.isnan(values)).sum(axis=-1)
    return np.nansum(values, axis=-1) / np.where(count > 0, count, np.nan)


def _interval(samples: np.ndarray) -> list[float] | None:
    known = samples[~np.isnan(samples)]
    return np.percentile(known, [2.5, 97.5]).tolist() if len(known) else None


def _plain(value: np.ndarray) -> float | None:
    return None if np.isnan(value) else float(value)
