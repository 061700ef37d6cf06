"""Folds that keep each video whole."""

import re

import numpy as np


def video_folds(videos: np.ndarray, count: int) -> np.ndarray:
    """Each row's fold. Largest first, each video joins the fold with the fewest rows so far.

    The two people of one recording, NAME_left and NAME_right, stay together.
    """
    recordings = [re.sub(r"_(left|right)$", "", video) for video in videos]
    _, index, sizes = np.unique(recordings, return_inverse=True, return_counts=True)
    folds, loads = np.empty(len(sizes), int), np.zeros(count, int)
    for recording in np.argsort(-sizes, kind="stable"):
        folds[recording] = loads.argmin()
        loads[folds[recording]] += sizes[recording]
    return folds[index]
