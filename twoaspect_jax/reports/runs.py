"""What the report shows of a run: its logs, and its best model on the validation rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from twoaspect_jax.config import changes
from twoaspect_jax.data.annotations import Rows
from twoaspect_jax.data.timeline import Timeline
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.rows import frame_logits, row_outputs
from twoaspect_jax.model.network import assemble
from twoaspect_jax.scoring.metrics import full_score
from twoaspect_jax.scoring.thresholds import decide
from twoaspect_jax.training.inputs import validation_split
from twoaspect_jax.training.workdir import read_config, read_metrics
from twoaspect_jax.weights.loading import load_model

SAMPLED_FRAMES = 48  # for the attention maps and t-SNE; each gives U tokens a perspective


@dataclass(frozen=True)
class RunStudy:
    name: str
    settings: dict[str, Any]  # those that differ from the paper's
    metrics: list[dict[str, Any]]
    rows: Rows
    untrained: list[str]  # labels whose outputs are NaN in all that follows
    outputs: np.ndarray  # [rows, 22]
    unsmoothed: np.ndarray
    predictions: np.ndarray  # [rows, 15]
    scores: dict[str, Any]
    mu: dict[str, np.ndarray]  # [22] for each direction, between neighbouring frames
    faces: np.ndarray  # a sample
    stages: dict[str, np.ndarray]  # the sample's attention maps and perspectives, if it has them


def study_run(workdir: Path, data: Path | None = None, precision: str | None = None) -> RunStudy:
    config = read_config(workdir)
    model = load_model(workdir)
    config.model.update(model.spec.settings())  # format 1 records those that were asked for
    settings = changes(config)
    config.data.root = str(data or config.data.root)
    split = validation_split(config.data)
    predictor, timeline = Predictor([model], precision=precision), Timeline.of(split.rows)
    logits = frame_logits(predictor, split, timeline.source)
    outputs = row_outputs(predictor, timeline, logits)
    predictions = decide(outputs, predictor.au_limits(split.rows.videos))

    network = assemble(model.spec, model.weights)
    memories = {"forward": network.forward_memory, "backward": network.backward_memory}
    keeps = {
        name: np.asarray(m.keep(jnp.ones(1))[0]) for name, m in memories.items() if m is not None
    }

    faces = split.faces(np.random.default_rng(0).permutation(timeline.source)[:SAMPLED_FRAMES])
    size = predictor.batch_size
    found = [predictor.stages(faces[first : first + size]) for first in range(0, len(faces), size)]
    wanted = [name for name in ("attention", "perspectives") if name in found[0]]
    return RunStudy(
        name=str(workdir).encode(errors="backslashreplace").decode(),
        settings=settings,
        metrics=read_metrics(workdir),
        rows=split.rows,
        untrained=predictor.untrained,
        outputs=outputs,
        unsmoothed=predictor.outputs(logits)[timeline.index],
        predictions=predictions,
        scores=full_score(split.rows.labels, predictions, split.rows.videos),
        mu={name: np.where(np.isnan(outputs[0]), np.nan, k / (1 - k)) for name, k in keeps.items()},
        faces=faces,
        stages={name: np.concatenate([batch[name] for batch in found]) for name in wanted},
    )
