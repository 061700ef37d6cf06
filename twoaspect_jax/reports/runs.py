"""What the report shows of a run: its logs, and its best model on the validation rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from twoaspect_jax.config import unflatten
from twoaspect_jax.data.folder import Split
from twoaspect_jax.data.splits import validation_split
from twoaspect_jax.data.timeline import Timeline
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.rows import RowResults, predict_rows
from twoaspect_jax.model.assembly import assemble
from twoaspect_jax.settings import DEFAULTS, changes
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.weights.saved import SavedModel
from twoaspect_jax.workdir import RUN_RECORD, read_metrics, read_run_record

SAMPLED_FRAMES = 48  # for the attention maps and t-SNE; each gives U tokens a perspective


@dataclass(frozen=True)
class RunStudy:
    name: str
    settings: dict[str, Any]  # those that differ from the paper's
    metrics: list[dict[str, Any]]
    untrained: list[str]  # labels whose outputs are NaN
    results: RowResults
    scores: dict[str, Any]
    mu: dict[str, dict[str, float]]  # by direction and output, between neighbouring frames
    faces: np.ndarray  # a sample
    stages: dict[str, np.ndarray]  # the sample's attention maps and perspectives, if it has them


def study_run(workdir: Path, data: Path | None = None, precision: str | None = None) -> RunStudy:
    settings, model = read_run_record(workdir)["config"], load_model(workdir)
    # Format 1 records the sizes that were asked for, not those that were used.
    settings |= {f"model.{name}": value for name, value in model.spec.settings().items()}
    split = _validation_split(workdir, settings, data)
    if split.rows.label_set != model.spec.label_set:
        raise UserError(
            f"{split.rows.path} has other labels than {workdir} was trained on; give its own data, "
            "or use `twoaspect evaluate`."
        )
    predictor = Predictor([model], precision=precision)
    results = predict_rows(predictor, split)

    distinct = Timeline.of(split.rows).source
    faces = split.faces(np.random.default_rng(0).permutation(distinct)[:SAMPLED_FRAMES])
    has_regions = model.spec.interaction != "none"
    return RunStudy(
        name=str(workdir).encode(errors="backslashreplace").decode(),
        settings=changes(settings),
        metrics=read_metrics(workdir),
        untrained=predictor.untrained,
        results=results,
        scores=results.scores(),
        mu=_learnt_mu(model),
        faces=faces,
        stages=predictor.stages(faces, ["attention", "perspectives"]) if has_regions else {},
    )


def _validation_split(workdir: Path, settings: dict[str, Any], data: Path | None) -> Split:
    names = [name for name in DEFAULTS if name.startswith("data.")]
    config = unflatten({name: DEFAULTS[name] for name in names})
    try:
        config.update_from_flattened_dict({name: settings[name] for name in names})
    except TypeError as error:
        raise UserError(f"{workdir / RUN_RECORD} is damaged ({error}); restore it.") from None
    config.data.root = str(data or config.data.root)
    return validation_split(config.data)


def _learnt_mu(model: SavedModel) -> dict[str, dict[str, float]]:
    network, label_set = assemble(model.spec, model.weights), model.spec.label_set
    titles = {"valence": "Valence, arousal", "arousal": "Valence, arousal"}
    titles |= {"expression": "Expression"}
    found = {}
    for direction in ("forward", "backward"):
        if (memory := getattr(network, f"{direction}_memory")) is not None:
            keep = np.asarray(memory.keep(jnp.ones(1))[0])
            by_label = zip(label_set.output_labels, keep / (1 - keep), strict=True)
            found[direction] = {titles.get(n, n): mu for n, mu in by_label if n in model.trained}
    return found
