"""From probabilities to decisions, with a threshold for each AU."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from twoaspect_jax.data.annotations import Rows
from twoaspect_jax.data.folds import video_folds
from twoaspect_jax.labels import TASKS, LabelSet, match_names
from twoaspect_jax.scoring.metrics import f1

FOLDS = 5
# Nearest to 0.5 first, so that a tie keeps the threshold there.
CANDIDATES = np.array(sorted(np.arange(1, 20) / 20, key=lambda value: abs(value - 0.5)))


@dataclass(frozen=True)
class Thresholds:
    """An AU is on above its threshold.

    A video that helped to choose `au` is judged by thresholds chosen without its fold instead, so
    no command can tune and score on the same rows. Such videos are known by a hash of their name.
    """

    au: list[float]
    without_fold: list[list[float]] = field(default_factory=list)
    fold_of_video: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for row in (self.au, *self.without_fold):
            if len(row) != len(self.au) or not all(0 <= threshold <= 1 for threshold in row):
                raise ValueError(f"the thresholds {row} are not a probability for each AU")
        folds, by_video = set(range(len(self.without_fold))), self.fold_of_video
        if not isinstance(by_video, dict) or not folds.issuperset(by_video.values()):
            raise ValueError("fold_of_video names folds that have no thresholds")

    @classmethod
    def tune(cls, rows: Rows, outputs: np.ndarray) -> "Thresholds":
        labels, probabilities = rows.labels_of("au"), outputs[:, rows.label_set.output_slices["au"]]
        folds = video_folds(rows.videos, FOLDS)
        fold_of_video = dict(zip(rows.videos, folds.tolist(), strict=True))
        return cls(
            _best(labels, probabilities),
            [_best(labels[folds != k], probabilities[folds != k]) for k in range(FOLDS)],
            {_hash(video): fold for video, fold in fold_of_video.items()},
        )

    def for_videos(self, videos: np.ndarray) -> np.ndarray:
        """[rows, AUs]."""
        names, index = np.unique(videos, return_inverse=True)
        folds = [self.fold_of_video.get(_hash(name), -1) for name in names]
        return np.array([*self.without_fold, self.au])[folds][index]


def decide(outputs: np.ndarray, thresholds: np.ndarray, label_set: LabelSet) -> np.ndarray:
    """[rows, outputs] to predictions, [rows, labels]. An untrained output stays NaN."""
    va, expression, au = (outputs[:, label_set.output_slices[task]] for task in TASKS)
    if label_set.expressions:
        likeliest = expression.argmax(axis=1, keepdims=True)
        expression = np.where(np.isnan(expression[:, :1]), np.nan, likeliest)
    return np.hstack([va, expression, np.where(np.isnan(au), np.nan, au > thresholds)])


def translate(predictions: np.ndarray, source: LabelSet, target: LabelSet) -> np.ndarray:
    """Into another label set, by name. An expression that it lacks is a miss for every class."""
    translated = np.full((len(predictions), len(target.label_names)), np.nan)
    for ours, theirs in match_names(target.label_names, source.label_names).items():
        translated[:, ours] = predictions[:, theirs]
    classes = match_names(source.expressions, target.expressions)
    expression = translated[:, target.label_slices["expression"]]  # a view
    if not classes:
        expression[...] = np.nan
    predicted = ~np.isnan(expression)
    no_class = len(target.expressions)
    table = np.array([classes.get(index, no_class) for index in range(len(source.expressions))])
    expression[predicted] = table[expression[predicted].astype(int)]
    return translated


def _best(labels: np.ndarray, probabilities: np.ndarray) -> list[float]:
    claimed = (probabilities > CANDIDATES[:, None, None]) & ~np.isnan(labels)
    actual = labels == 1
    scores = f1((claimed & actual).sum(axis=1), claimed.sum(axis=1) + actual.sum(axis=0))
    return CANDIDATES[scores.argmax(axis=0)].tolist()


def _hash(video: str) -> str:
    return hashlib.sha256(video.encode()).hexdigest()[:12]
