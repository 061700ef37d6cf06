"""A timeline for each face of a video: valence and arousal, expressions, AUs."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from twoaspect_jax.errors import UserError
from twoaspect_jax.files import whole_or_absent
from twoaspect_jax.inference.results import Frame
from twoaspect_jax.labels import AU, AUS, EXPRESSION, EXPRESSIONS, OUTPUTS
from twoaspect_jax.reports.style import BLUE, EXPRESSION_COLOURS, ORANGE, PLOT_STYLE

log = logging.getLogger(__name__)

MAX_FACES = 6  # those seen longest
MAX_POINTS = 2000  # longer videos are averaged down to this


def timeline_file(path: Path) -> AbstractContextManager[Callable[[Frame], None]]:
    """Gives a function to call with each frame, in order; the plot is drawn at the end."""
    if path.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg"):
        raise UserError(f"The plot {path} must end in .png, .pdf, .svg or .jpg.")
    return _collect(path)


@contextmanager
def _collect(path: Path) -> Iterator[Callable[[Frame], None]]:
    moments, unit = array("d"), "Frame"
    tracks: dict[int, array[float]] = defaultdict(
        lambda: array("f")
    )  # a frame's place, its outputs

    def add(frame: Frame) -> None:
        nonlocal unit
        for face in frame.faces:
            outputs = face.valence, face.arousal, *face.expressions.values(), *face.aus.values()
            tracks[face.id].extend((len(moments), *outputs))
        unit = "Frame" if frame.time is None else "Seconds"
        moments.append(frame.index if frame.time is None else frame.time)

    yield add
    if not tracks:
        log.warning("No face was found, so %s was not drawn.", path)
        return
    shown = sorted(sorted(tracks, key=lambda face: -len(tracks[face]))[:MAX_FACES])
    with matplotlib.rc_context(PLOT_STYLE), whole_or_absent(path) as draft:
        figure = Figure(figsize=(11, 5.2 * len(shown)))
        if len(shown) < len(tracks):
            figure.suptitle(f"The {len(shown)} of {len(tracks)} faces that were seen longest")
        for face, panel in zip(
            shown, figure.subfigures(len(shown), squeeze=False).flat, strict=True
        ):
            axes = panel.subplots(3, sharex=True, height_ratios=(3, 2.6, 3.4))
            _draw(axes, *_on_grid(np.array(moments), np.reshape(tracks[face], (-1, 1 + OUTPUTS))))
            axes[0].set_title(f"Face {face}", fontweight="bold")
            axes[-1].set_xlabel(unit)
        figure.savefig(draft)


def _on_grid(moments: np.ndarray, track: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edges of each point in time, and its mean outputs: NaN while the face is away."""
    stride = -(-len(moments) // MAX_POINTS)
    edges = np.append(moments[::stride], moments[-1] + (np.ptp(moments) / len(moments) or 1))
    points = track[:, 0].astype(int) // stride
    sums = np.zeros((len(edges) - 1, OUTPUTS))
    np.add.at(sums, points, track[:, 1:])
    counts = np.bincount(points, minlength=len(sums))[:, None]
    return edges, sums / np.where(counts, counts, np.nan)


def _draw(axes: Any, edges: np.ndarray, outputs: np.ndarray) -> None:
    dial, moods, units = axes
    held = np.vstack([outputs, outputs[-1:]])  # the last value lasts to the last edge
    beside: dict[str, Any] = {
        "loc": "center left",
        "bbox_to_anchor": (1, 0.5),
        "labelspacing": 0.25,
    }
    dial.axhline(0, color="#d5d9de", linewidth=0.8)
    dial.plot(edges, held[:, 0], color=BLUE, linewidth=2, label="Valence")
    dial.plot(edges, held[:, 1], color=ORANGE, linewidth=2, label="Arousal")
    dial.set(ylim=(-1.05, 1.05), yticks=(-1, 0, 1), xlim=(edges[0], edges[-1]))
    dial.legend(**beside)

    colours = EXPRESSION_COLOURS.values()
    shares = np.nan_to_num(held[:, EXPRESSION]).T
    moods.stackplot(edges, shares, labels=EXPRESSIONS, colors=colours, step="post", linewidth=0)
    moods.set(ylim=(0, 1), yticks=(0, 1), ylabel="Probability")
    moods.legend(reverse=True, **beside)

    rows = np.arange(len(AUS) + 1) - 0.5
    mesh = units.pcolormesh(
        edges, rows, outputs[:, AU].T, cmap="Blues", vmin=0, vmax=1, rasterized=True
    )
    units.set(yticks=range(len(AUS)), yticklabels=AUS, ylim=(rows[-1], rows[0]))
    units.figure.colorbar(mesh, units.inset_axes((1.015, 0, 0.015, 1)), label="Probability")
