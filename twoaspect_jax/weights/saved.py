"""A model as it is kept, and the model folder: config.json beside model.safetensors."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.files import whole_or_absent, write_text
from twoaspect_jax.labels import FACE_SIZE, LabelSet
from twoaspect_jax.model.assembly import BACKBONE, Weights, abstract_model, weights_of
from twoaspect_jax.model.backbones import UnknownBackbone
from twoaspect_jax.model.smoothing import span_of
from twoaspect_jax.model.spec import PRECISIONS, ModelSpec
from twoaspect_jax.scoring.thresholds import Thresholds
from twoaspect_jax.versions import FORMAT_VERSION, read_json
from twoaspect_jax.weights.migrations import MIGRATION_ERRORS, is_format_1, migrate_model_folder

CONFIG, TENSORS = "config.json", "model.safetensors"
CROPS = "aligned", "box"


@dataclass(frozen=True)
class SavedModel:
    """A whole model, or only a pretrained backbone for training to start from."""

    spec: ModelSpec
    weights: Weights
    trained: tuple[str, ...]  # the outputs of other labels are never shown
    thresholds: Thresholds
    mirror: bool = False  # whether predictions average each face with its mirror image
    precision: str = "auto"  # its run's train.precision, in which it was validated
    crop: str = "aligned"  # or "box": the detector's box, at the model's image size
    drawn: bool = False  # whether it knows only drawn faces

    @classmethod
    def untuned(cls, spec: ModelSpec, weights: Weights, trained: tuple[str, ...]) -> "SavedModel":
        """With every AU's threshold at 0.5."""
        return cls(spec, weights, trained, Thresholds([0.5] * len(spec.label_set.action_units)))

    @property
    def whole(self) -> bool:
        return any(not name.startswith(BACKBONE) for name in self.weights)

    @property
    def crop_side(self) -> int:
        return self.spec.image_size if self.crop == "box" else FACE_SIZE

    def by_the_clock(self) -> "SavedModel":
        """Smooths by time where this one does by row, and the same at 30 frames a second."""
        if self.spec.time_aware or self.spec.smoothing == "none":
            return self
        spec = dataclasses.replace(self.spec, time_aware=True)
        weights = {}
        for name, shape in weight_shapes(spec).items():
            weights[name] = self.weights[name.replace("_memory/log_span/", "_memory/mu/")]
            if "_memory/log_span/" in name:
                weights[name] = np.full(shape, np.log(span_of(weights[name])), np.float32)
        return dataclasses.replace(self, spec=spec, weights=weights)

    def describe(self) -> dict[str, Any]:
        """Everything but the weights, as JSON."""
        model = dataclasses.asdict(self.spec)
        labels = model.pop("label_set")
        preprocessing = {name: model.pop(name) for name in ("image_size", "mean", "std")}
        return {
            "format_version": FORMAT_VERSION,
            "labels": labels,
            "trained": self.trained,
            "preprocessing": {"face_size": FACE_SIZE, "crop": self.crop, **preprocessing},
            "model": model,
            "mirror": self.mirror,
            "precision": self.precision,
            "drawn": self.drawn,
            "thresholds": dataclasses.asdict(self.thresholds),
        }

    @classmethod
    def from_description(cls, description: Any, weights: Weights, source: Path) -> "SavedModel":
        try:
            model = cls._from_json(description, weights)
            wanted = weight_shapes(model.spec, model.whole)
        except UnknownBackbone as error:
            raise UserError(f"{source}: {error}") from None
        except (KeyError, OverflowError, TypeError, UserError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{source} has a damaged description ({cause}); restore it.") from None
        if names := misfits(weights, wanted):
            raise UserError(
                f"{source}: these weights do not fit its description, or the code of its backbone, "
                f"{model.spec.backbone}:\n{abridge(names)}"
            )
        return model

    @classmethod
    def _from_json(cls, description: Any, weights: Weights) -> "SavedModel":
        preprocessing, settings = description["preprocessing"], dict(description["model"])
        label_set = LabelSet.from_json(description["labels"])
        spec = ModelSpec(
            au_tokens=tuple(settings.pop("au_tokens", ())),
            image_size=preprocessing["image_size"],
            mean=tuple(preprocessing["mean"]),
            std=tuple(preprocessing["std"]),
            label_set=label_set,
            **settings,
        )
        mirror, precision, trained = (description[k] for k in ("mirror", "precision", "trained"))
        thresholds = Thresholds(**description["thresholds"])
        crop, drawn = preprocessing.get("crop", "aligned"), description.get("drawn", False)
        valid = {
            "drawn": isinstance(drawn, bool),
            "mirror": isinstance(mirror, bool),
            "precision": precision in PRECISIONS,
            "trained": isinstance(trained, list) and set(trained) <= set(label_set.label_names),
            "preprocessing": preprocessing["face_size"] == FACE_SIZE and crop in CROPS,
            "thresholds": len(thresholds.au) == len(label_set.action_units),
        }
        for name, is_valid in valid.items():
            if not is_valid:
                raise ValueError(f"{name} is {description[name]!r}")
        return cls(spec, weights, tuple(trained), thresholds, mirror, precision, crop, drawn)


def weight_shapes(spec: ModelSpec, whole: bool = True) -> dict[str, tuple[int, ...]]:
    """A backbone alone has only what a PyTorch file would: parameters and batch statistics."""
    model = abstract_model(spec)
    if whole:
        return {name: array.shape for name, array in weights_of(model).items()}
    learnt = weights_of(model.backbone, (nnx.Param, nnx.BatchStat))
    return {BACKBONE + name: array.shape for name, array in learnt.items()}


def misfits(arrays: Weights, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The names of the arrays that are missing, unknown or of another shape."""
    found = {name: np.shape(array) for name, array in arrays.items()}
    return sorted(name for name in {*found, *shapes} if found.get(name) != shapes.get(name))


def read_model_folder(folder: Path) -> SavedModel:
    description, tensors = read_json(folder / CONFIG), (folder / TENSORS).read_bytes()
    checksum = hashlib.sha256(tensors).hexdigest()
    if not is_format_1(description) and description.get("sha256") != checksum:
        raise UserError(
            f"{folder / TENSORS} is damaged: its SHA-256 is not the one in {CONFIG}; "
            "fetch both again."
        )
    try:
        weights = safetensors.numpy.load(tensors)
    except safetensors.SafetensorError as error:
        raise UserError(f"{folder / TENSORS} is damaged ({error}); fetch it again.") from None
    if is_format_1(description):
        try:
            description, weights = migrate_model_folder(description, weights)
        except MIGRATION_ERRORS as error:
            raise UserError(f"{folder / CONFIG} is damaged ({error!r}); restore it.") from None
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
