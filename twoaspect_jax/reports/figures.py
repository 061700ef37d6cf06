"""The report's plots. Each gives a figure, or None where the run has nothing to show."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from twoaspect_jax.data.timeline import time_order
from twoaspect_jax.labels import AU, AUS, EXPRESSION, EXPRESSIONS, LABEL_AU, LABEL_EXPRESSION
from twoaspect_jax.reports.runs import RunStudy
from twoaspect_jax.reports.style import BLUE, INK, ORANGE

WIDTH = 11  # inches


def curves(runs: Sequence[RunStudy]) -> Figure:
    figure = Figure(figsize=(WIDTH, 3.4))
    panels = ("train", "loss", "Training loss"), ("validation", "score", "Validation score")
    for axes, (split, key, title) in zip(figure.subplots(1, 2), panels, strict=True):
        lines = []
        for run in runs:
            points = [(r["epoch"], r[key]) for r in run.metrics if r["split"] == split]
            marker = "o" if len(points) < 30 else ""
            lines += axes.plot(
                *np.array(points, float).reshape(-1, 2).T, marker=marker, markersize=3
            )
        axes.set(title=title, xlabel="Epoch")
    axes.legend(lines, [run.name for run in runs])
    return figure


def au_scores(runs: Sequence[RunStudy]) -> Figure | None:
    scores = np.array([list(run.scores["f1_by_au"].values()) for run in runs], float)
    if np.isnan(scores).all():
        return None
    figure, width = Figure(figsize=(WIDTH, 3)), 0.8 / len(runs)
    axes, places = figure.subplots(), np.arange(len(AUS))
    bars: list[Any] = [
        axes.bar(places - 0.4 + (i + 0.5) * width, row, width) for i, row in enumerate(scores)
    ]
    axes.set(xticks=places, xticklabels=AUS, ylim=(0, 1), ylabel="F1")
    figure.legend(bars, [run.name for run in runs], loc="outside lower center", ncols=3)
    return figure


def agreement(run: RunStudy) -> Figure | None:
    """The confusion matrix, and valence and arousal against their labels."""
    if np.isnan(run.outputs[0, : AU.start]).all():
        return None
    figure = Figure(figsize=(WIDTH, 3.9))
    matrix, *scatters = figure.subplots(1, 3)
    pairs = np.stack([run.rows.labels[:, LABEL_EXPRESSION], run.predictions[:, LABEL_EXPRESSION]])
    counts = np.zeros((len(EXPRESSIONS), len(EXPRESSIONS)), int)
    np.add.at(counts, tuple(pairs[:, ~np.isnan(pairs).any(axis=0)].astype(int)), 1)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    matrix.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 0.5 else INK
        matrix.text(
            column, row, counts[row, column], ha="center", va="center", color=colour, size=7
        )
    matrix.set_xticks(range(len(EXPRESSIONS)), EXPRESSIONS, rotation=45, ha="right")
    matrix.set_yticks(range(len(EXPRESSIONS)), EXPRESSIONS)
    matrix.set(title="Expressions", xlabel="Predicted", ylabel="Label")

    for task, (axes, name) in enumerate(zip(scatters, ("Valence", "Arousal"), strict=True)):
        axes.plot((-1, 1), (-1, 1), color="#b5bcc4", linewidth=1)
        opacity = min(0.5, 20 / len(run.rows) ** 0.6)
        axes.scatter(run.rows.labels[:, task], run.outputs[:, task], 5, BLUE, alpha=opacity, lw=0)
        axes.set(title=name, xlabel="Label", ylabel="Predicted", aspect="equal")
    for axes, label in zip(figure.axes, ("expression", "valence", "arousal"), strict=True):
        axes.set_visible(label not in run.untrained)
    return figure


def timelines(run: RunStudy) -> Figure:
    """The two videos with the most labels."""
    labels = run.rows.labels
    tasks_labelled = (~np.isnan(labels)).sum(axis=1)
    videos = [
        video for video, _ in Counter(np.repeat(run.rows.videos, tasks_labelled)).most_common(2)
    ]
    trained = ~np.isnan(run.outputs[0])
    panels = int(trained[: EXPRESSION.start + 1].sum() + trained[AU].any())
    figure, order = Figure(figsize=(WIDTH, 1 + 1.25 * panels)), time_order(run.rows)
    grid = figure.subplots(panels, len(videos), sharex="col", squeeze=False)
    for video, column in zip(videos, grid.T, strict=True):
        rows = order[run.rows.videos[order] == video]
        mood = int(run.outputs[rows, EXPRESSION].mean(axis=0).argmax())
        au = int(
            np.where(trained[AU], np.nan_to_num(labels[rows, LABEL_AU]).std(axis=0), -1).argmax()
        )
        expression = labels[rows, LABEL_EXPRESSION]
        series = {
            "Valence": (0, labels[rows, 0]),
            "Arousal": (1, labels[rows, 1]),
            EXPRESSIONS[mood]: (EXPRESSION.start + mood, 1 - np.sign(abs(expression - mood))),
            AUS[au]: (AU.start + au, labels[rows, LABEL_AU][:, au]),
        }
        series = {name: pair for name, pair in series.items() if trained[pair[0]]}
        frames = run.rows.frames[rows]
        for axes, (name, (output, truth)) in zip(column, series.items(), strict=True):
            axes.plot(frames, truth, ".", color=INK, markersize=3, label="Label")
            axes.plot(
                frames, run.unsmoothed[rows, output], color=ORANGE, lw=0.8, label="Each frame alone"
            )
            axes.plot(frames, run.outputs[rows, output], color=BLUE, lw=1.8, label="Smoothed")
            axes.set(ylabel=name, ylim=(-1.05 if output < 2 else -0.05, 1.05))
        column[0].set_title(video)
        column[-1].set_xlabel("Frame")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def attention_maps(run: RunStudy) -> Figure | None:
    if "attention" not in run.stages:
        return None
    faces, regions, columns = run.faces[:2], run.stages["attention"].shape[-1], 12
    lines = -(-regions // columns)
    figure = Figure(figsize=(WIDTH, 1.08 * lines * len(faces)))
    grid = figure.subplots(lines * len(faces), columns, squeeze=False).reshape(len(faces), -1)
    for axes in grid.flat:
        axes.axis("off")
    for face, maps, cells in zip(faces, run.stages["attention"], grid, strict=False):
        for region, axes in enumerate(cells[:regions]):
            axes.imshow(face.mean(axis=-1), cmap="gray", extent=(0, 1, 0, 1))
            axes.imshow(
                maps[..., region],
                "inferno",
                alpha=0.55,
                extent=(0, 1, 0, 1),
                interpolation="bicubic",
            )
            axes.set_title(region + 1, size=8, pad=2)
    return figure


def perspectives(run: RunStudy) -> Figure | None:
    """The paper's Figure 2."""
    tokens = run.stages.get("perspectives")
    if tokens is None or tokens.shape[1] < 2:
        return None
    points = tokens.swapaxes(0, 1).reshape(-1, tokens.shape[-1])
    embedded = TSNE(perplexity=min(30, len(points) / 3), random_state=0).fit_transform(points)
    figure = Figure(figsize=(WIDTH, 4.6))
    axes = figure.subplots()
    for number, (half, colour) in enumerate(
        zip(np.split(embedded, 2), (BLUE, ORANGE), strict=True), 1
    ):
        axes.scatter(
            half[:, 0], half[:, 1], 8, colour, alpha=0.6, lw=0, label=f"Perspective {number}"
        )
    axes.axis("off")
    figure.legend(loc="outside lower center", ncols=2, markerscale=2.5)
    return figure
