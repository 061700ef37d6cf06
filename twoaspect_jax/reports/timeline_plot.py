"""A timeline for each face of a video: valence and arousal, expressions, AUs."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.results import Frame
from twoaspect_jax.labels import AU, AUS, EXPRESSION, EXPRESSIONS, OUTPUTS, VA
from twoaspect_jax.outputs import Kind
from twoaspect_jax.reports.recording import Output, Painter
from twoaspect_jax.reports.style import BLUE, EXPRESSION_COLOURS, ORANGE, PLOT_STYLE

log = logging.getLogger(__name__)

BESIDE: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "labelspacing": 0.25}
MAX_FACES = 6  # those seen longest
MAX_POINTS = 2000  # longer videos are averaged down to this
MARK = "A timeline by twoaspect"
MARKED: dict[str, dict[str, Any]] = {  # how each format takes the mark
    **{suffix: {"metadata": {"Title": MARK}} for suffix in (".png", ".pdf", ".svg")},
    ".jpg": {"pil_kwargs": {"comment": MARK}},
}


def timeline_output(path: Path) -> Output:
    if path.suffix.lower() not in MARKED:
        raise UserError(f"The plot {path} must end in .png, .pdf, .svg or .jpg.")
    return Output(path, Kind.marked("a timeline", MARK), _collect)


@contextmanager
def _collect(path: Path) -> Iterator[Painter]:
    """The plot is drawn at the end."""
    moments, unit = array("d"), "Frame"
    tracks: dict[int, array[float]] = defaultdict(
        lambda: array("f")
    )  # a frame's place, its outputs

    def add(frame: Frame) -> None:
        nonlocal unit
        for face in frame.faces:
            outputs = (np.nan if value is None else value for value in face.outputs())
            tracks[face.id].extend((len(moments), *outputs))
        unit = "Frame" if frame.time is None else "Seconds"
        moments.append(frame.index if frame.time is None else frame.time)

    yield add
    if not tracks:
        log.warning("No face was found, so no timeline was drawn.")
        return
    shown = sorted(sorted(tracks, key=lambda face: -len(tracks[face]))[:MAX_FACES])
    trained = ~np.isnan(tracks[shown[0]][1 : 1 + OUTPUTS])
    painters, _, heights = zip(*(panel for panel in PANELS if trained[panel[1]].any()), strict=True)
    with matplotlib.rc_context(PLOT_STYLE):
        figure = Figure(figsize=(11, (0.7 + sum(heights) / 2) * len(shown)))
        if len(shown) < len(tracks):
            figure.suptitle(f"The {len(shown)} of {len(tracks)} faces that were seen longest")
        for face, panel in zip(
            shown, figure.subfigures(len(shown), squeeze=False).flat, strict=True
        ):
            axes = panel.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[
                :, 0
            ]
            edges, outputs = _on_grid(
                np.array(moments), np.reshape(tracks[face], (-1, 1 + OUTPUTS))
            )
            for draw, own in zip(painters, axes, strict=True):
                draw(own, edges, outputs)
            axes[0].set_xlim(edges[0], edges[-1])
            axes[0].set_title(f"Face {face}", fontweight="bold")
            axes[-1].set_xlabel(unit)
        figure.savefig(path, **MARKED[path.suffix.lower()])


def _on_grid(moments: np.ndarray, track: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edges of each point in time, and its mean outputs: NaN while the face is away."""
    stride = -(-len(moments) // MAX_POINTS)
    edges = np.append(moments[::stride], moments[-1] + (np.ptp(moments) / len(moments) or 1))
    points = track[:, 0].astype(int) // stride
    sums = np.zeros((len(edges) - 1, OUTPUTS))
    np.add.at(sums, points, track[:, 1:])
    counts = np.bincount(points, minlength=len(sums))[:, None]
    return edges, sums / np.where(counts, counts, np.nan)


def _held(outputs: np.ndarray) -> np.ndarray:
    """The last value lasts to the last edge."""
    return np.vstack([outputs, outputs[-1:]])


def _valence_and_arousal(axes: Any, edges: np.ndarray, outputs: np.ndarray) -> None:
    axes.axhline(0, color="#d5d9de", linewidth=0.8)
    for values, name, colour in zip(
        _held(outputs).T, ("Valence", "Arousal"), (BLUE, ORANGE), strict=False
    ):
        if not np.isnan(values).all():
            axes.plot(edges, values, color=colour, linewidth=2, label=name)
    axes.set(ylim=(-1.05, 1.05), yticks=(-1, 0, 1))
    axes.legend(**BESIDE)


def _expressions(axes: Any, edges: np.ndarray, outputs: np.ndarray) -> None:
    colours, shares = EXPRESSION_COLOURS.values(), np.nan_to_num(_held(outputs)[:, EXPRESSION]).T
    axes.stackplot(edges, shares, labels=EXPRESSIONS, colors=colours, step="post", linewidth=0)
    axes.set(ylim=(0, 1), yticks=(0, 1), ylabel="Probability")
    axes.legend(reverse=True, **BESIDE)


def _aus(axes: Any, edges: np.ndarray, outputs: np.ndarray) -> None:
    trained = ~np.isnan(outputs[:, AU]).all(axis=0)
    names, values = np.array(AUS)[trained], outputs[:, AU][:, trained].T
    rows = np.arange(len(names) + 1) - 0.5
    mesh = axes.pcolormesh(edges, rows, values, cmap="Blues", vmin=0, vmax=1, rasterized=True)
    axes.set(yticks=range(len(names)), yticklabels=names, ylim=(rows[-1], rows[0]))
    axes.figure.colorbar(mesh, axes.inset_axes((1.015, 0, 0.015, 1)), label="Probability")


# Each task's panel, its outputs and its height.
PANELS = (_valence_and_arousal, VA, 3), (_expressions, EXPRESSION, 2.6), (_aus, AU, 3.4)
