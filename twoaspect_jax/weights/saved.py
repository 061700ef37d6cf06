"""A model as it is kept, and the model folder: config.json beside model.safetensors."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.files import whole_or_absent, write_text
from twoaspect_jax.labels import AUS, EXPRESSIONS, FACE_SIZE
from twoaspect_jax.model.network import TwoAspect, Weights, weights_of
from twoaspect_jax.model.spec import PRECISIONS, ModelSpec
from twoaspect_jax.scoring.thresholds import Thresholds

FORMAT_VERSION = 2  # of model folders and workdirs alike; see docs/formats.md
CONFIG, TENSORS = "config.json", "model.safetensors"
RUN_RECORD = "run.json"  # what makes a folder a workdir
BACKBONE = "backbone/"


@dataclass(frozen=True)
class SavedModel:
    """A whole model, or only a pretrained backbone for training to start from."""

    spec: ModelSpec
    weights: Weights
    thresholds: Thresholds = field(default_factory=Thresholds)
    mirror: bool = False  # whether predictions average each face with its mirror image
    precision: str = "auto"  # its run's train.precision, in which it was validated

    @property
    def whole(self) -> bool:
        return any(not name.startswith(BACKBONE) for name in self.weights)

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as JSON."""
        model = dataclasses.asdict(self.spec)
        preprocessing = {name: model.pop(name) for name in ("image_size", "mean", "std")}
        return {
            "format_version": FORMAT_VERSION,
            "labels": {"expressions": EXPRESSIONS, "action_units": AUS},
            "preprocessing": {"face_size": FACE_SIZE, **preprocessing},
            "model": model,
            "mirror": self.mirror,
            "precision": self.precision,
            "thresholds": dataclasses.asdict(self.thresholds),
        }

    @classmethod
    def from_description(cls, description: Any, weights: Weights, source: Path) -> "SavedModel":
        try:
            size, mean, std = (
                description["preprocessing"][k] for k in ("image_size", "mean", "std")
            )
            spec = ModelSpec(
                **description["model"], image_size=size, mean=tuple(mean), std=tuple(std)
            )
            thresholds = Thresholds(**description["thresholds"])
            model = cls(spec, weights, thresholds, description["mirror"], description["precision"])
            if model.precision not in PRECISIONS:
                raise KeyError(model.precision)
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{source} has a damaged description ({error!r}); restore it."
            ) from None
        wanted = weight_shapes(spec, model.whole)
        found = {name: np.shape(array) for name, array in weights.items()}
        if found != wanted:
            names = sorted({name for name, _ in found.items() ^ wanted.items()})
            raise UserError(
                f"{source}: these weights do not fit its description:\n{abridge(names)}"
            )
        return model


def weight_shapes(spec: ModelSpec, whole: bool = True) -> dict[str, tuple[int, ...]]:
    weights = weights_of(TwoAspect(spec))
    return {name: w.shape for name, w in weights.items() if whole or name.startswith(BACKBONE)}


def read_json(path: Path) -> dict[str, Any]:
    """One of this package's JSON files; refused if a later release wrote it."""
    try:
        content = dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}); restore it.") from None
    version = content.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade twoaspect-jax."
        )
    return content


def migrate(description: dict[str, Any], workdir: Path | None = None) -> dict[str, Any]:
    """Updates an earlier format's description of a model, or of a workdir's checkpoint."""
    if description.get("format_version") == 1:  # only the run's record had the precision
        precision = "auto"
        if workdir:
            precision = read_json(workdir / RUN_RECORD)["config"]["train.precision"]
        description = description | {"format_version": 2, "precision": precision}
    return description


def read_model_folder(folder: Path) -> SavedModel:
    description = migrate(read_json(folder / CONFIG))
    try:
        weights = safetensors.numpy.load_file(folder / TENSORS)
    except safetensors.SafetensorError as error:
        raise UserError(f"{folder / TENSORS} is damaged ({error}); fetch it again.") from None
    return SavedModel.from_description(description, weights, folder)


def write_model_folder(model: SavedModel, folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise UserError(
            f"{folder} is not empty; name a new folder, so that nothing is overwritten."
        )
    tensors = {name: np.array(array, order="C") for name, array in model.weights.items()}
    with whole_or_absent(folder / TENSORS) as draft:
        draft.write_bytes(safetensors.numpy.save(tensors))
    write_text(folder / CONFIG, json.dumps(model.describe(), indent=2) + "\n")
