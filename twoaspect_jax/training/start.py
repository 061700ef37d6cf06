"""The model that a new run starts from."""

import dataclasses
import logging

from ml_collections import ConfigDict

from twoaspect_jax.config import changes
from twoaspect_jax.errors import UserError
from twoaspect_jax.model.layers import random_init
from twoaspect_jax.model.network import TwoAspect, Weights, weights_of
from twoaspect_jax.model.spec import BACKBONES, ModelSpec
from twoaspect_jax.weights import hub
from twoaspect_jax.weights.loading import load_weights
from twoaspect_jax.weights.saved import SavedModel

log = logging.getLogger(__name__)

# Settings that a config may change in a whole model that it fine-tunes.
ADJUSTABLE = ("image_size", "smoothing", "time_aware", "initial_state")


def initial_model(config: ConfigDict) -> SavedModel:
    """Seeded random weights, overlaid with what model.weights names."""
    settings = config.model.to_dict()
    source = settings.pop("weights")
    del settings["freeze_backbone"]
    spec = ModelSpec(**settings)
    backbone = BACKBONES[spec.backbone]
    spec = dataclasses.replace(spec, mean=backbone.mean, std=backbone.std)

    default = backbone.hub_id and hub.SCHEME + backbone.hub_id
    source = {"default": default, "none": None}.get(source, source)
    pretrained: Weights = {}
    trained: tuple[str, ...] = ()
    if source is not None:
        try:
            saved = load_weights(source)
        except UserError as error:
            raise UserError(f"model.weights: {error}") from None
        pretrained = saved.weights
        if saved.whole:
            asked = {
                name: settings[name] for name in ADJUSTABLE if f"model.{name}" in changes(config)
            }
            spec, trained = dataclasses.replace(saved.spec, **asked), saved.trained
        else:
            fixed = {name: getattr(saved.spec, name) for name in ("backbone", "mean", "std")}
            spec = dataclasses.replace(spec, **fixed)
        for name, value in settings.items():
            if getattr(spec, name) != value:
                log.info("model.%s is %s, as in %s.", name, getattr(spec, name), source)
    fresh = weights_of(TwoAspect(spec, random_init(config.seed)))
    weights = {name: pretrained.get(name, array) for name, array in fresh.items()}
    return SavedModel(spec, weights, trained=trained)
