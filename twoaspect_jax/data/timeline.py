"""Rows in the order that time gives them."""

from dataclasses import dataclass

import numpy as np

from twoaspect_jax.data.annotations import Rows


def time_order(rows: Rows) -> np.ndarray:
    """Row indices by video and then frame number, whatever the file's order."""
    videos, keys = (
        np.unique(column, return_inverse=True)[1] for column in (rows.videos, rows.keys)
    )
    # Labels break the last ties, which are repeated images.
    return np.lexsort((*np.nan_to_num(rows.labels, nan=-5).T, keys, rows.frames, videos))


def video_starts(rows: Rows) -> np.ndarray:
    """For rows in time order: true at each video's first."""
    return np.append(True, rows.videos[1:] != rows.videos[:-1])


def frame_gaps(frames: np.ndarray) -> np.ndarray:
    """Frames since the row before. Where a video starts, the value is never read."""
    return np.diff(frames, prepend=frames[:1]).astype(np.float32)


@dataclass(frozen=True)
class Timeline:
    """Each distinct image once, in time order."""

    rows: Rows
    source: np.ndarray  # for each image here, one of the file's rows that has it
    index: np.ndarray  # for each of the file's rows, its image's place here

    @classmethod
    def of(cls, rows: Rows) -> "Timeline":
        order = time_order(rows)
        keys = rows.keys[order]
        new = np.append(True, keys[1:] != keys[:-1])
        index = np.empty(len(rows), int)
        index[order] = np.cumsum(new) - 1
        return cls(rows[order[new]], order[new], index)
