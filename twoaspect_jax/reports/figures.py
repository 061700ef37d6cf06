"""The report's plots. Each comes with its data, or is None where the run has nothing to show."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from twoaspect_jax.data.timeline import Timeline, time_order
from twoaspect_jax.inference.rows import RowResults
from twoaspect_jax.labels import FACE_SIZE
from twoaspect_jax.reports.runs import RunStudy
from twoaspect_jax.reports.style import BLUE, INK, ORANGE

WIDTH = 11  # inches


class Plot(NamedTuple):
    figure: Figure
    data: pd.DataFrame  # every point that it shows


def curves(runs: Sequence[RunStudy]) -> Plot:
    figure, data = Figure(figsize=(WIDTH, 3.4)), []
    panels = ("train", "loss", "Training loss"), ("validation", "score", "Validation score")
    for axes, (split, key, title) in zip(figure.subplots(1, 2), panels, strict=True):
        lines = []
        for run in runs:
            points = [(r["epoch"], r[key]) for r in run.metrics if r["split"] == split]
            marker = "o" if len(points) < 30 else ""
            epochs, values = np.array(points, float).reshape(-1, 2).T
            lines += axes.plot(epochs, values, marker=marker, markersize=3)
            data.append({"run": run.name, "measure": key, "epoch": epochs, "value": values})
        axes.set(title=title, xlabel="Epoch")
    axes.legend(lines, [run.name for run in runs])
    return Plot(figure, _joined(data))


def _joined(parts: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.concat(map(pd.DataFrame, parts))


def au_scores(runs: Sequence[RunStudy]) -> Plot | None:
    by_au = [run.scores["f1_by_au"] for run in runs]
    aus = list(dict.fromkeys(au for f1s in by_au for au in f1s if f1s[au] is not None))
    scores = np.array([[f1s.get(au) for au in aus] for f1s in by_au], float)
    if np.isnan(scores).all():
        return None
    figure, width = Figure(figsize=(WIDTH, 3)), 0.8 / len(runs)
    axes, places = figure.subplots(), np.arange(len(aus))
    bars: list[Any] = [
        axes.bar(places - 0.4 + (i + 0.5) * width, row, width) for i, row in enumerate(scores)
    ]
    axes.set(ylim=(0, 1), ylabel="F1")
    axes.set_xticks(places, aus, rotation=90 if len("".join(aus)) > 100 else 0)
    figure.legend(bars, [run.name for run in runs], loc="outside lower center", ncols=3)
    data = [{"run": r.name, "au": aus, "f1": row} for r, row in zip(runs, scores, strict=True)]
    return Plot(figure, _joined(data))


def agreement(run: RunStudy) -> Plot | None:
    """The confusion matrix, and valence and arousal against their labels."""
    results, label_set = run.results, run.results.label_set
    wanted = "expression", "valence", "arousal"
    shown = [name for name in wanted if name in _labelled(results)]
    if not shown:
        return None
    figure = Figure(figsize=(WIDTH, max(3.9, 1 + 0.25 * len(label_set.expressions))))
    data = pd.DataFrame({"image": results.rows.images})
    for name, axes in zip(shown, figure.subplots(1, len(shown), squeeze=False)[0], strict=True):
        column = label_set.label_names.index(name)
        labels, predictions = results.rows.labels[:, column], results.predictions[:, column]
        data[f"{name}_label"], data[f"{name}_predicted"] = labels, predictions
        if name == "expression":
            for side in ("expression_label", "expression_predicted"):
                data[side] = data[side].map(dict(enumerate(label_set.expressions)))
            _confusion_matrix(axes, labels, predictions, label_set.expressions)
            continue
        axes.plot((-1, 1), (-1, 1), color="#b5bcc4", linewidth=1)
        axes.scatter(labels, predictions, 5, BLUE, alpha=min(0.5, 20 / len(labels) ** 0.6), lw=0)
        axes.set(title=name.capitalize(), xlabel="Label", ylabel="Predicted", aspect="equal")
    return Plot(figure, data)


def _labelled(results: RowResults) -> list[str]:
    """The labels that the model was trained for and that some row has."""
    known = ~np.isnan(results.rows.labels + results.predictions).all(axis=0)
    return np.array(results.label_set.label_names)[known].tolist()


def _confusion_matrix(
    axes: Any, labels: np.ndarray, predictions: np.ndarray, names: Sequence[str]
) -> None:
    known = ~np.isnan(labels)
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (labels[known].astype(int), predictions[known].astype(int)), 1)
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    shades = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.figure.colorbar(shades, axes.inset_axes((1.04, 0, 0.05, 1)), label="Share of the label")
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if fractions[row, column] > 0.5 else INK
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=7)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(title="Expressions", xlabel="Predicted", ylabel="Label")


def timelines(run: RunStudy) -> Plot | None:
    """The two videos with the most labels. Photos have no timeline."""
    results, rows = run.results, run.results.rows
    label_counts = Counter(np.repeat(rows.videos, (~np.isnan(rows.labels)).sum(axis=1)))
    lengths, order = Counter(Timeline.of(rows).rows.videos), time_order(rows)
    names = [name for name, _ in label_counts.most_common() if lengths[name] > 1][:2]
    videos = {name: order[rows.videos[order] == name] for name in names}
    series = {video: _series(results, chosen) for video, chosen in videos.items()}
    panels = max(map(len, series.values()), default=0)
    if not panels:
        return None

    figure, data = Figure(figsize=(WIDTH, 1 + 1.25 * panels)), []
    grid = figure.subplots(panels, len(videos), sharex="col", squeeze=False)
    for (video, chosen), column in zip(videos.items(), grid.T, strict=True):
        frames = rows.frames[chosen]
        for axes, (name, output, truth) in zip(column, series[video], strict=True):
            alone, smoothed = results.unsmoothed[chosen, output], results.outputs[chosen, output]
            axes.plot(frames, truth, ".", color=INK, markersize=3, label="Label")
            axes.plot(frames, alone, color=ORANGE, lw=0.8, label="Each frame alone")
            axes.plot(frames, smoothed, color=BLUE, lw=1.8, label="Smoothed")
            signed = output < results.label_set.output_slices["va"].stop
            axes.set(ylabel=name, ylim=(-1.05 if signed else -0.05, 1.05))
            values = {"label": truth, "alone": alone, "smoothed": smoothed}
            data.append({"video": video, "output": name, "frame": frames} | values)
        column[0].set_title(video)
        column[-1].set_xlabel("Frame")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return Plot(figure, _joined(data))


def _series(results: RowResults, chosen: np.ndarray) -> list[tuple[str, int, np.ndarray]]:
    """Valence, arousal, the likeliest expression and the liveliest AU: name, output and labels."""
    label_set, rows, outputs = results.label_set, results.rows[chosen], results.outputs[chosen]
    shown_labels, series = _labelled(results), []
    trained = np.isin(label_set.output_labels, shown_labels)
    for index, name in enumerate(label_set.names_of("va")):
        series.append((name.capitalize(), index, rows.labels[:, index]))
    if label_set.expressions:
        span, labels = label_set.output_slices["expression"], rows.labels_of("expression")[:, 0]
        index = int(outputs[:, span].mean(axis=0).argmax())
        shown = np.where(np.isnan(labels), np.nan, labels == index)
        series.append((label_set.expressions[index], span.start + index, shown))
    if label_set.action_units:
        span, labels = label_set.output_slices["au"], rows.labels_of("au")
        index = int(np.where(trained[span], np.nan_to_num(labels).std(axis=0), -1).argmax())
        series.append((label_set.action_units[index], span.start + index, labels[:, index]))
    return [(name, output, labels) for name, output, labels in series if trained[output]]


def attention_maps(run: RunStudy) -> Plot | None:
    if "attention" not in run.stages:
        return None
    faces, attention = run.faces[:2], run.stages["attention"][:2]
    regions, columns, pitch = attention.shape[-1], 12, FACE_SIZE + np.array([24, 8])
    lines = math.ceil(regions / columns)
    figure = Figure(figsize=(WIDTH, 1.05 * lines * len(faces)))
    # One picture holds them all: a panel for each would take seconds to lay out.
    axes, mosaic = figure.subplots(), np.ones((*pitch * (lines * len(faces), columns), 3))
    for index, (face, maps) in enumerate(zip(faces, attention, strict=True)):
        for region in range(regions):
            row, column = divmod(region, columns)
            top, left = pitch * (index * lines + row, column) + (20, 0)
            mosaic[top : top + FACE_SIZE, left : left + FACE_SIZE] = _lit(face, maps[..., region])
            axes.text(left + FACE_SIZE / 2, top - 4, str(region + 1), ha="center", size=8)
    axes.imshow(mosaic, interpolation="none")
    axes.axis("off")
    scale = ScalarMappable(cmap="inferno")
    bar = figure.colorbar(scale, axes.inset_axes((1.01, 0.05, 0.012, 0.85)), ticks=(0, 1))
    bar.set_ticklabels(["Its least", "Its most"])
    places = np.indices(attention.shape).reshape(4, -1) + 1
    data = dict(zip(("face", "row", "column", "region"), places, strict=True))
    return Plot(figure, pd.DataFrame(data | {"attention": attention.ravel()}))


def _lit(face: np.ndarray, attention: np.ndarray) -> np.ndarray:
    smooth = cv2.resize(attention, (FACE_SIZE, FACE_SIZE), interpolation=cv2.INTER_CUBIC)
    heat = colormaps["inferno"](Normalize(attention.min(), attention.max())(smooth))
    return 0.55 * heat[..., :3] + 0.45 * face.mean(axis=-1, keepdims=True) / 255


def perspectives(run: RunStudy) -> Plot | None:
    """The paper's Figure 2."""
    tokens = run.stages.get("perspectives")
    if tokens is None or tokens.shape[1] < 2:
        return None
    points = tokens.swapaxes(0, 1).reshape(-1, tokens.shape[-1])
    perplexity = min(30, len(points) / 3)
    embedded = TSNE(perplexity=perplexity, max_iter=500, angle=0.8, random_state=0).fit_transform(
        points
    )
    figure = Figure(figsize=(WIDTH, 4.6))
    axes = figure.subplots()
    for index, half in enumerate(np.split(embedded, 2)):
        colour, label = (BLUE, ORANGE)[index], f"Perspective {index + 1}"
        axes.scatter(half[:, 0], half[:, 1], 8, colour, alpha=0.6, lw=0, label=label)
    axes.axis("off")
    figure.legend(loc="outside lower center", ncols=2, markerscale=2.5)
    data = {"perspective": np.repeat([1, 2], len(points) // 2)}
    return Plot(figure, pd.DataFrame(data | {"x": embedded[:, 0], "y": embedded[:, 1]}))
