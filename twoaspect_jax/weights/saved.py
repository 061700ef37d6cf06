"""A model as it is kept, and the model folder: config.json beside model.safetensors."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.files import whole_or_absent, write_text
from twoaspect_jax.labels import AUS, EXPRESSIONS, FACE_SIZE, LABEL_NAMES
from twoaspect_jax.model.network import TwoAspect, Weights, weights_of
from twoaspect_jax.model.spec import PRECISIONS, ModelSpec
from twoaspect_jax.scoring.thresholds import Thresholds
from twoaspect_jax.weights.migrations import is_format_1, migrate_model_folder

FORMAT_VERSION = 2  # of model folders and workdirs alike; see docs/formats.md
CONFIG, TENSORS = "config.json", "model.safetensors"
RUN_RECORD = "run.json"  # what makes a folder a workdir
BACKBONE = "backbone/"
LABELS = {"expressions": list(EXPRESSIONS), "action_units": list(AUS)}


@dataclass(frozen=True)
class SavedModel:
    """A whole model, or only a pretrained backbone for training to start from."""

    spec: ModelSpec
    weights: Weights
    thresholds: Thresholds = field(default_factory=Thresholds)
    mirror: bool = False  # whether predictions average each face with its mirror image
    precision: str = "auto"  # its run's train.precision, in which it was validated
    trained: tuple[str, ...] = LABEL_NAMES  # the outputs of other labels are never shown

    @property
    def whole(self) -> bool:
        return any(not name.startswith(BACKBONE) for name in self.weights)

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as JSON."""
        model = dataclasses.asdict(self.spec)
        preprocessing = {name: model.pop(name) for name in ("image_size", "mean", "std")}
        return {
            "format_version": FORMAT_VERSION,
            "labels": LABELS,
            "trained": self.trained,
            "preprocessing": {"face_size": FACE_SIZE, **preprocessing},
            "model": model,
            "mirror": self.mirror,
            "precision": self.precision,
            "thresholds": dataclasses.asdict(self.thresholds),
        }

    @classmethod
    def from_description(cls, description: Any, weights: Weights, source: Path) -> "SavedModel":
        try:
            model = cls._from_json(description, weights)
            wanted = weight_shapes(model.spec, model.whole)
        except (KeyError, MemoryError, TypeError, UserError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{source} has a damaged description ({cause}); restore it.") from None
        if names := misfits(weights, wanted):
            raise UserError(
                f"{source}: these weights do not fit its description:\n{abridge(names)}"
            )
        return model

    @classmethod
    def _from_json(cls, description: Any, weights: Weights) -> "SavedModel":
        size, mean, std = (description["preprocessing"][k] for k in ("image_size", "mean", "std"))
        spec = ModelSpec(**description["model"], image_size=size, mean=tuple(mean), std=tuple(std))
        mirror, precision, trained = (description[k] for k in ("mirror", "precision", "trained"))
        valid = {
            "labels": description["labels"] == LABELS,
            "mirror": isinstance(mirror, bool),
            "precision": precision in PRECISIONS,
            "trained": isinstance(trained, list) and set(trained) <= set(LABEL_NAMES),
            "preprocessing": description["preprocessing"]["face_size"] == FACE_SIZE,
        }
        for name, is_valid in valid.items():
            if not is_valid:
                raise ValueError(f"{name} is {description[name]!r}")
        thresholds = Thresholds(**description["thresholds"])
        return cls(spec, weights, thresholds, mirror, precision, tuple(trained))


def weight_shapes(spec: ModelSpec, whole: bool = True) -> dict[str, tuple[int, ...]]:
    weights = weights_of(TwoAspect(spec))
    return {name: w.shape for name, w in weights.items() if whole or name.startswith(BACKBONE)}


def misfits(arrays: Weights, shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """The names of the arrays that are missing, unknown or of another shape."""
    found = {name: np.shape(array) for name, array in arrays.items()}
    return sorted({name for name, _ in found.items() ^ shapes.items()})


def read_json(path: Path) -> dict[str, Any]:
    """One of this package's JSON files; refused if a later release wrote it."""
    try:
        content = dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (RecursionError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}); restore it.") from None
    version = content.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int):
        raise UserError(f"{path} is damaged (format_version is {version!r}); restore it.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade twoaspect-jax."
        )
    return content


def read_run_record(workdir: Path) -> dict[str, Any]:
    path = workdir / RUN_RECORD
    if not path.exists():
        raise UserError(f"{workdir} has no {RUN_RECORD}; name the workdir of a training run.")
    record = read_json(path)
    for name, kind in {"config": dict, "data_digest": str, "launches": list}.items():
        if not isinstance(record.get(name), kind):
            raise UserError(f"{path} lacks {name!r}: it is damaged, or another program's.")
    return record


def read_model_folder(folder: Path) -> SavedModel:
    description, tensors = read_json(folder / CONFIG), (folder / TENSORS).read_bytes()
    if is_format_1(description):
        description = migrate_model_folder(description)
    elif description.get("sha256") != hashlib.sha256(tensors).hexdigest():
        raise UserError(
            f"{folder / TENSORS} is damaged: its SHA-256 is not the one in {CONFIG}; "
            "fetch both again."
        )
    try:
        weights = safetensors.numpy.load(tensors)
    except safetensors.SafetensorError as error:
        raise UserError(f"{folder / TENSORS} is damaged ({error}); fetch it again.") from None
    return SavedModel.from_description(description, weights, folder / CONFIG)


def write_model_folder(model: SavedModel, folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise UserError(
            f"{folder} is not empty; name a new folder, so that nothing is overwritten."
        )
    tensors = safetensors.numpy.save({n: np.array(w, order="C") for n, w in model.weights.items()})
    with whole_or_absent(folder / TENSORS) as draft:
        draft.write_bytes(tensors)
    description = model.describe() | {"sha256": hashlib.sha256(tensors).hexdigest()}
    write_text(folder / CONFIG, json.dumps(description, indent=2) + "\n")
