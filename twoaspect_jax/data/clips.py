"""Training batches: flat runs of frames, with a flag where each clip starts.

A batch is a function of the seed and the step alone, so a run resumes exactly on any number of
hosts.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from twoaspect_jax.data.annotations import Rows
from twoaspect_jax.data.timeline import frame_gaps, time_order, video_starts


class BatchPlan(NamedTuple):
    rows: np.ndarray
    gaps: np.ndarray
    starts: np.ndarray  # of clips
    opens: np.ndarray  # the starts that are also those of a video of several frames


class ClipSampler:
    """Each pass cuts every video anew into clips, shuffles them and lays them end to end.

    A pass has every row once, and its last batch is filled from its first. With `balance` above 0,
    clips are drawn instead, in proportion to their expressions' counts to the power of -balance.
    """

    def __init__(
        self, rows: Rows, batch_size: int, clip_length: int, seed: int, balance: float = 0
    ):
        self.batch_size, self.clip_length, self.seed = batch_size, clip_length, seed
        self.steps_per_pass = math.ceil(len(rows) / batch_size)
        self._order = time_order(rows)
        self._rows = rows[self._order]
        self._videos = np.split(np.arange(len(rows)), np.flatnonzero(video_starts(self._rows))[1:])
        self._opens = np.zeros(len(rows), bool)
        for video in self._videos:
            self._opens[video[0]] = self._rows.keys[video[0]] != self._rows.keys[video[-1]]
        self._rarity = None
        if balance and rows.label_set.expressions:
            self._rarity = _rarity(self._rows.labels_of("expression")[:, 0], balance)
        self._plan = lru_cache(2)(self._plan_pass)

    def batch(self, step: int) -> BatchPlan:
        number, index = divmod(step, self.steps_per_pass)
        places, starts = self._plan(number)
        chosen = (index * self.batch_size + np.arange(self.batch_size)) % len(places)
        places, starts = places[chosen], starts[chosen]
        starts[0] = True  # a clip that crosses into this batch starts again
        gaps = frame_gaps(self._rows.frames[places])
        return BatchPlan(self._order[places], gaps, starts, self._opens[places])

    def exposure(self) -> np.ndarray:
        """How often a pass is expected to show each row, with mean 1."""
        shown = np.ones(len(self._rows))
        if self._rarity is not None:
            for clip in self._cut(np.random.default_rng(self.seed)):
                shown[self._order[clip]] = self._rarity[clip].mean()
        return shown

    def _plan_pass(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng((self.seed, number))
        clips = self._cut(rng)
        if self._rarity is None:
            chosen = rng.permutation(len(clips))
        else:
            odds = np.array([self._rarity[clip].mean() for clip in clips])
            chosen = rng.choice(len(clips), 2 * len(clips), p=odds / odds.sum())  # more than enough
        places = np.concatenate([clips[i] for i in chosen])
        return places, np.concatenate([clips[i] == clips[i][0] for i in chosen])

    def _cut(self, rng: np.random.Generator) -> list[np.ndarray]:
        clips = []
        for video in self._videos:
            first_cut = rng.integers(1, self.clip_length + 1)
            fits = len(video) <= self.clip_length
            clips += np.split(video, [] if fits else range(first_cut, len(video), self.clip_length))
        return clips


def _rarity(expressions: np.ndarray, balance: float) -> np.ndarray:
    """A weight for each row, with mean 1. A row without an expression keeps its natural share."""
    known = ~np.isnan(expressions)
    weights = np.ones(len(expressions))
    if known.any():
        classes = expressions[known].astype(int)
        rarity = np.bincount(classes)[classes] ** -float(balance)
        weights[known] = rarity / rarity.mean()
    return weights
