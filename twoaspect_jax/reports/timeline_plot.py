"""A timeline for each face of a video: valence and arousal, expressions, AUs."""

import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.results import Frame
from twoaspect_jax.labels import LabelSet
from twoaspect_jax.outputs import Kind
from twoaspect_jax.reports.recording import Output, Painter
from twoaspect_jax.reports.style import BLUE, ORANGE, PLOT_STYLE, expression_colours

log = logging.getLogger(__name__)

BESIDE: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "labelspacing": 0.25}
MAX_FACES = 6  # those seen longest
MAX_POINTS = 2000  # longer videos are averaged down to this
MARK = "A timeline by twoaspect"
MARKED: dict[str, dict[str, Any]] = {  # how each format takes the mark
    **{suffix: {"metadata": {"Title": MARK}} for suffix in (".png", ".pdf", ".svg")},
    ".jpg": {"pil_kwargs": {"comment": MARK}},
}


def timeline_output(path: Path, label_set: LabelSet) -> Output:
    if path.suffix.lower() not in MARKED:
        raise UserError(f"The plot {path} must end in .png, .pdf, .svg or .jpg.")
    return Output(path, Kind.marked("a timeline", MARK), partial(_collect, label_set))


@contextmanager
def _collect(label_set: LabelSet, path: Path) -> Iterator[Painter]:
    """The plot is drawn at the end."""
    moments, unit = array("d"), "Frame"
    # For each face, rows that lie end to end: a frame's place in `moments`, and its outputs.
    tracks: dict[int, array[float]] = defaultdict(lambda: array("f"))

    def add(frame: Frame) -> None:
        nonlocal unit
        for face in frame.faces:
            outputs = (np.nan if value is None else value for value in face.outputs(label_set))
            tracks[face.id].extend((len(moments), *outputs))
        unit = "Frame" if frame.time is None else "Seconds"
        moments.append(frame.index if frame.time is None else frame.time)

    yield add
    if not tracks:
        log.warning("No face was found, so no timeline was drawn.")
        return
    width = 1 + len(label_set.output_names)
    rows = {face: np.reshape(track, (-1, width)) for face, track in tracks.items()}
    with matplotlib.rc_context(PLOT_STYLE):
        figure = _draw(np.array(moments), unit, rows, label_set)
        figure.savefig(path, **MARKED[path.suffix.lower()])


def _draw(
    moments: np.ndarray, unit: str, tracks: dict[int, np.ndarray], label_set: LabelSet
) -> Figure:
    longest = sorted(tracks, key=lambda face: -len(tracks[face]))
    shown = sorted(longest[:MAX_FACES])
    first_outputs = label_set.split_outputs(tracks[shown[0]][0, 1:])
    tasks = [task for task, outputs in first_outputs.items() if not np.isnan(outputs).all()]
    # A panel grows where it has more names to show than the challenge's.
    heights = [max(HEIGHTS[task], 0.28 * len(label_set.names_of(task))) for task in tasks]

    figure = Figure(figsize=(11, (0.7 + sum(heights) / 2) * len(shown)))
    if len(shown) < len(tracks):
        figure.suptitle(f"The {len(shown)} of {len(tracks)} faces that were seen longest")
    for face, part in zip(shown, figure.subfigures(len(shown), squeeze=False).flat, strict=True):
        panels = part.subplots(len(tasks), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
        edges, outputs = _on_grid(moments, tracks[face])
        for task, axes in zip(tasks, panels, strict=True):
            PAINTERS[task](axes, edges, outputs[:, label_set.output_slices[task]], label_set)
        panels[0].set_xlim(edges[0], edges[-1])
        panels[0].set_title(f"Face {face}", fontweight="bold")
        panels[-1].set_xlabel(unit)
    return figure


def _on_grid(moments: np.ndarray, track: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edges of each point in time, and its mean outputs: NaN while the face is away."""
    stride = math.ceil(len(moments) / MAX_POINTS)
    edges = np.append(moments[::stride], moments[-1] + (np.ptp(moments) / len(moments) or 1))
    points = track[:, 0].astype(int) // stride
    sums = np.zeros((len(edges) - 1, track.shape[1] - 1))
    np.add.at(sums, points, track[:, 1:])
    counts = np.bincount(points, minlength=len(sums))[:, None]
    return edges, sums / np.where(counts, counts, np.nan)


def _held(outputs: np.ndarray) -> np.ndarray:
    """The last value lasts to the last edge."""
    return np.vstack([outputs, outputs[-1:]])


def _valence_and_arousal(axes: Any, edges: np.ndarray, outputs: np.ndarray, _: LabelSet) -> None:
    axes.axhline(0, color="#d5d9de", linewidth=0.8)
    colours = {"Valence": BLUE, "Arousal": ORANGE}
    for values, name in zip(_held(outputs).T, colours, strict=True):
        if not np.isnan(values).all():
            axes.plot(edges, values, color=colours[name], linewidth=2, label=name)
    axes.set(ylim=(-1.05, 1.05), yticks=(-1, 0, 1))
    axes.legend(**BESIDE)


def _expressions(axes: Any, edges: np.ndarray, outputs: np.ndarray, label_set: LabelSet) -> None:
    colours, layers = expression_colours(label_set), np.nan_to_num(_held(outputs)).T
    axes.stackplot(edges, layers, labels=colours, colors=colours.values(), step="post", linewidth=0)
    axes.set(ylim=(0, 1), yticks=(0, 1), ylabel="Probability")
    axes.legend(reverse=True, **BESIDE)


def _aus(axes: Any, edges: np.ndarray, outputs: np.ndarray, label_set: LabelSet) -> None:
    trained = ~np.isnan(outputs).all(axis=0)
    names, values = np.array(label_set.action_units)[trained], outputs[:, trained].T
    rows = np.arange(len(names) + 1) - 0.5
    mesh = axes.pcolormesh(edges, rows, values, cmap="Blues", vmin=0, vmax=1, rasterized=True)
    axes.set(yticks=range(len(names)), yticklabels=names, ylim=(rows[-1], rows[0]))
    axes.figure.colorbar(mesh, axes.inset_axes((1.015, 0, 0.015, 1)), label="Probability")


PAINTERS: dict[str, Any] = {"va": _valence_and_arousal, "expression": _expressions, "au": _aus}
HEIGHTS = {"va": 3, "expression": 2.6, "au": 3.4}
