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
from twoaspect_jax.inference.cropping import Pyramid, turned_by
from twoaspect_jax.inference.media import Clip, clock_of
from twoaspect_jax.inference.results import Face, Frame
from twoaspect_jax.labels import LabelSet
from twoaspect_jax.outputs import DRAWINGS, TIMELINE_MARK
from twoaspect_jax.reports.recording import Output, Painter
from twoaspect_jax.reports.style import BLUE, ORANGE, PLOT_STYLE, expression_colours

log = logging.getLogger(__name__)

BESIDE: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "labelspacing": 0.25}
MAX_FACES = 6  # those seen longest
PORTRAIT = 160  # pixels
MAX_POINTS = 2000  # longer videos are averaged down to this
MARKED: dict[str, dict[str, Any]] = {  # how each format takes the mark
    **{suffix: {"metadata": {"Title": TIMELINE_MARK}} for suffix in (".png", ".pdf", ".svg")},
    ".jpg": {"pil_kwargs": {"comment": TIMELINE_MARK}},
}


def timeline_output(path: Path, clip: Clip, label_set: LabelSet) -> Output:
    if path.suffix.lower() not in MARKED:
        raise UserError(f"The plot {path} must end in .png, .pdf, .svg or .jpg.")
    return Output(path, DRAWINGS["-timeline"], partial(_collect, clip, label_set))


@contextmanager
def _collect(clip: Clip, label_set: LabelSet, path: Path) -> Iterator[Painter]:
    """The plot is drawn at the end."""
    moments, unit = array("d"), "Frame"
    # For each face, rows that lie end to end: a frame's place in `moments`, and its outputs.
    tracks: dict[int, array[float]] = defaultdict(lambda: array("f"))
    clearest: dict[int, tuple[Frame, Face]] = {}

    def add(frame: Frame) -> None:
        nonlocal unit
        for face in frame.faces:
            outputs = (np.nan if value is None else value for value in face.outputs(label_set))
            tracks[face.id].extend((len(moments), *outputs))
            if face.id not in clearest or _is_clearer(face, clearest[face.id][1]):
                clearest[face.id] = frame, face
        unit = "Frame" if frame.time is None else "Seconds"
        moments.append(frame.index if frame.time is None else frame.time)

    yield add
    if not tracks:
        log.warning("%s has no face, so no timeline was drawn.", clip.files[0])
        return
    width = 1 + len(label_set.output_names)
    rows = {face: np.reshape(track, (-1, width)) for face, track in tracks.items()}
    shown = sorted(sorted(rows, key=lambda face: -len(rows[face]))[:MAX_FACES])
    portraits = _portraits(clip, [clearest[face] for face in shown])
    with matplotlib.rc_context(PLOT_STYLE):
        figure = _draw(np.array(moments), unit, rows, portraits, label_set)
        figure.savefig(path, **MARKED[path.suffix.lower()])


def _is_clearer(face: Face, other: Face) -> bool:
    """By a margin, so that the frame is an early one: the clip is read again up to it."""
    return (face.confidence or 0) > (other.confidence or 0) + 0.02


def _portraits(clip: Clip, chosen: list[tuple[Frame, Face]]) -> dict[int, np.ndarray]:
    clocks = {clock_of(frame.index, frame.time) for frame, _ in chosen}
    portraits = {}
    for picture in clip.pictures([], clocks.__contains__):
        for frame, face in chosen:
            if frame.index == picture.index:
                x, y, width, height = face.box
                side = max(width, height) * (1.3 if face.confidence else 1)  # a crop has no more
                step = side / PORTRAIT * turned_by(face.roll or 0)
                centre = complex(x + (width - 1) / 2, y + (height - 1) / 2)
                portraits[face.id] = Pyramid(picture.pixels).cut(centre, step, PORTRAIT)
        if len(portraits) == len(chosen):
            break
    return portraits


def _draw(
    moments: np.ndarray,
    unit: str,
    tracks: dict[int, np.ndarray],
    portraits: dict[int, np.ndarray],
    label_set: LabelSet,
) -> Figure:
    shown = sorted(portraits)
    first_outputs = label_set.split_outputs(tracks[shown[0]][0, 1:])
    tasks = [task for task, outputs in first_outputs.items() if not np.isnan(outputs).all()]
    # A panel grows where it has more names to show than the challenge's.
    heights = [max(HEIGHTS[task], 0.28 * len(label_set.names_of(task))) for task in tasks]

    figure = Figure(figsize=(12, (0.7 + sum(heights) / 2) * len(shown)))
    if len(shown) < len(tracks):
        figure.suptitle(f"The {len(shown)} of {len(tracks)} faces that were seen longest")
    for face, part in zip(shown, figure.subfigures(len(shown), squeeze=False).flat, strict=True):
        left, right = part.subfigures(1, 2, width_ratios=(1, 7))
        portrait = left.subplots()
        portrait.imshow(portraits[face])
        portrait.set_title(f"Face {face}", fontweight="bold")
        portrait.set(anchor="N", xticks=(), yticks=(), frame_on=False)
        panels = right.subplots(len(tasks), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
        edges, outputs = _on_grid(moments, tracks[face])
        for task, axes in zip(tasks, panels, strict=True):
            PAINTERS[task](axes, edges, outputs[:, label_set.output_slices[task]], label_set)
        panels[0].set_xlim(edges[0], edges[-1])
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
