"""The model that a new run starts from."""

import dataclasses
import logging
from typing import TYPE_CHECKING, Any

import numpy as np
from ml_collections import ConfigDict

from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import CHALLENGE, LabelSet
from twoaspect_jax.model.assembly import BACKBONE, Weights, random_weights
from twoaspect_jax.model.backbones import find_backbone
from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.settings import DEFAULTS
from twoaspect_jax.weights import relabelling, unfolding
from twoaspect_jax.weights.loading import load_weights
from twoaspect_jax.weights.saved import SavedModel, weight_shapes

if TYPE_CHECKING:
    from twoaspect_jax.data.dataset import PreparedSplit

log = logging.getLogger(__name__)

# Settings that a config may change in a whole model that it fine-tunes.
ADJUSTABLE = ("image_size", "region_dropout", "smoothing", "time_aware", "initial_state")
UNFOLDING_FACES = 64


def initial_model(
    config: ConfigDict, label_set: LabelSet = CHALLENGE, training: "PreparedSplit | None" = None
) -> SavedModel:
    """What model.weights names, and seeded random weights for the rest."""
    saved = load_pretrained(config)
    spec = choose_spec(config, label_set, saved)
    shapes = weight_shapes(spec)
    if saved is None:
        return SavedModel.untuned(spec, random_weights(spec, config.seed), trained=())

    weights: Weights = {name: array for name, array in saved.weights.items() if name in shapes}
    relabelled = saved.whole and saved.spec.label_set != label_set
    given = weights.keys() - relabelling.BY_OUTPUT.keys() if relabelled else weights.keys()
    if given != shapes.keys():
        fresh = random_weights(spec, config.seed, given)
        weights |= fresh | relabelling.relabel_weights(saved, label_set, fresh)
    if training and unfolding.is_folded(weights):
        rows = np.random.default_rng(config.seed).permutation(len(training.rows))
        weights = unfolding.unfold(spec, weights, training.faces(rows[:UNFOLDING_FACES]))
    model = SavedModel.untuned(spec, weights, relabelling.relabel_trained(saved, label_set))
    return dataclasses.replace(model, drawn=saved.drawn)


def choose_spec(config: ConfigDict, label_set: LabelSet, saved: SavedModel | None) -> ModelSpec:
    """The config's, except for what pretrained weights decide."""
    asked = {name: config.model[name] for name in ModelSpec().settings()}
    if not asked["image_size"]:
        del asked["image_size"]

    if saved and saved.whole:
        adjusted = {n: asked[n] for n in ADJUSTABLE if config.model[n] != DEFAULTS[f"model.{n}"]}
        spec = dataclasses.replace(relabelling.relabel_spec(saved.spec, label_set), **adjusted)
    else:
        # A file's own size and normalisation come before those of the backbone's entry.
        source = saved.spec if saved else find_backbone(config.model.backbone)
        settings: dict[str, Any] = {"image_size": source.image_size} | asked
        if saved:
            settings["backbone"] = saved.spec.backbone
        spec = ModelSpec(**settings, mean=source.mean, std=source.std, label_set=label_set)
    for name, value in asked.items():
        if getattr(spec, name) != value:
            log.info("model.%s is %s, as in %s.", name, getattr(spec, name), config.model.weights)
    return spec


def load_pretrained(config: ConfigDict) -> SavedModel | None:
    source, backbone = config.model.weights, config.model.backbone
    told: dict[str, Any] = {"likely_backbone": backbone}
    if source == "default":  # which must fit this backbone, and no other
        entry = find_backbone(backbone)
        source, told = entry.weights, {"backbone": backbone, "mean": entry.mean, "std": entry.std}
    if source in (None, "none"):
        return None
    try:
        saved = load_weights(source, **told)
    except UserError as error:
        raise UserError(f"model.weights: {error}") from None
    if saved.crop == "box" and config.model.interaction != "none":  # the config's head goes on it
        backbone_alone = {n: array for n, array in saved.weights.items() if n.startswith(BACKBONE)}
        return SavedModel.untuned(saved.spec, backbone_alone, trained=())
    return saved
