"""From probabilities to decisions, with a threshold for each AU."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from twoaspect_jax.data.annotations import Rows
from twoaspect_jax.data.folds import video_folds
from twoaspect_jax.labels import AU, AUS, EXPRESSION, LABEL_AU, VA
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

    au: list[float] = field(default_factory=lambda: [0.5] * len(AUS))
    without_fold: list[list[float]] = field(default_factory=list)
    fold_of_video: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for limits in (self.au, *self.without_fold):
            if len(limits) != len(AUS) or not all(0 <= limit <= 1 for limit in limits):
                raise ValueError(f"the thresholds {limits} are not {len(AUS)} probabilities")
        folds, by_video = set(range(len(self.without_fold))), self.fold_of_video
        if not isinstance(by_video, dict) or not folds.issuperset(by_video.values()):
            raise ValueError("fold_of_video names folds that have no thresholds")

    @classmethod
    def tune(cls, rows: Rows, outputs: np.ndarray) -> "Thresholds":
        labels, probabilities = rows.labels[:, LABEL_AU], outputs[:, AU]
        folds = video_folds(rows.videos, FOLDS)
        return cls(
            _best(labels, probabilities),
            [_best(labels[folds != k], probabilities[folds != k]) for k in range(FOLDS)],
            {
                _hash(video): int(k)
                for video, k in dict(zip(rows.videos, folds, strict=True)).items()
            },
        )

    def for_videos(self, videos: np.ndarray) -> np.ndarray:
        """[rows, 12]."""
        names, index = np.unique(videos, return_inverse=True)
        folds = [self.fold_of_video.get(_hash(name), -1) for name in names]
        return np.array([*self.without_fold, self.au])[folds][index]


def decide(outputs: np.ndarray, au_limits: np.ndarray) -> np.ndarray:
    """[rows, 22] outputs to [rows, 15] predictions. An untrained output stays NaN."""
    expressions, aus = outputs[:, EXPRESSION], outputs[:, AU]
    expression = np.where(np.isnan(expressions[:, 0]), np.nan, expressions.argmax(axis=1))
    active = np.where(np.isnan(aus), np.nan, aus > au_limits)
    return np.column_stack([outputs[:, VA], expression, active])


def _best(labels: np.ndarray, probabilities: np.ndarray) -> list[float]:
    claimed = (probabilities > CANDIDATES[:, None, None]) & ~np.isnan(labels)
    actual = labels == 1
    scores = f1((claimed & actual).sum(axis=1), claimed.sum(axis=1) + actual.sum(axis=0))
    return CANDIDATES[scores.argmax(axis=0)].tolist()


def _hash(video: str) -> str:
    return hashlib.sha256(video.encode()).hexdigest()[:12]
