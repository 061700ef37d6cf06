"""The Two-Aspect model. Every variant is a setting of this one class.

images -> backbone -> regions -> perspectives -> task features -> classifiers | smoothing
          each frame alone, no state                                          | along time
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from twoaspect_jax.labels import AUS, EXPRESSIONS, OUTPUTS
from twoaspect_jax.model import smoothing
from twoaspect_jax.model.backbones import build_backbone
from twoaspect_jax.model.interaction import (
    QUERIES,
    Perspectives,
    QueryFusion,
    SMMFusion,
    TaskFeatures,
)
from twoaspect_jax.model.layers import EVALUATION, Init, Linear, Mode, blank_init, constant, weight
from twoaspect_jax.model.precision import products_in
from twoaspect_jax.model.regions import RegionAttention, RegionEncoders
from twoaspect_jax.model.spec import BACKBONES, ModelSpec

Weights = dict[str, Any]  # arrays by path, such as "classifiers/va/kernel"


class Classifiers(nnx.Module):
    def __init__(self, width: int, init: Init):
        self.va = Linear(width, 2, init)
        self.expression = Linear(width, len(EXPRESSIONS), init)
        self.au_kernel = weight(init, (len(AUS), width), width)  # AU i reads feature i alone
        self.au_bias = weight(init, (len(AUS),), width)

    @products_in(jnp.float32)
    def __call__(self, features: TaskFeatures) -> Array:
        """Gives [frames, 22] logits; valence and arousal are unclipped."""
        va, expression = (
            self.va(features["va"][:, 0]),
            self.expression(features["expression"][:, 0]),
        )
        au = (features["au"] * self.au_kernel[...]).sum(axis=-1) + self.au_bias[...]
        return jnp.concatenate([va, expression, au], axis=-1)


class TwoAspect(nnx.Module):
    def __init__(self, spec: ModelSpec, init: Init = blank_init):
        self.spec = spec
        self.backbone = build_backbone(spec, init)
        width = channels = BACKBONES[spec.backbone].channels
        if spec.interaction != "none":
            width = spec.region_width
            self.attention = RegionAttention(channels, spec.regions, init)
            self.encoders = RegionEncoders(channels, spec.regions, width, init)
            self.perspectives = Perspectives(spec, init)
            self.fusion = (SMMFusion if spec.interaction == "smm" else QueryFusion)(spec, init)
        self.classifiers = Classifiers(width, init)

        memory = smoothing.TimeMemory if spec.time_aware else smoothing.RowMemory
        self.forward_memory = memory() if spec.smoothing != "none" else None
        self.backward_memory = memory() if spec.smoothing == "bts" else None
        opens = spec.initial_state and spec.smoothing != "none"
        self.initial_state = nnx.Dict({task: constant(width, 1) for task in QUERIES if opens})

    def __call__(self, images: Array, mode: Mode = EVALUATION) -> dict[str, Any]:
        """Preprocessed images to unsmoothed "logits", with the stages on the way by name."""
        with products_in(images.dtype):
            return self.head(self.backbone(images, mode), mode)

    def head(self, feature_map: Array, mode: Mode = EVALUATION) -> dict[str, Any]:
        if self.spec.interaction == "none":
            pooled = feature_map.mean(axis=(1, 2), dtype=jnp.float32)[:, None]
            return {"logits": self.classifiers(dict.fromkeys(QUERIES, pooled))}
        with products_in(feature_map.dtype):
            attention = self.attention(feature_map, mode)
            regions = self.encoders(feature_map, attention, mode)
        with products_in(jnp.float32):
            perspectives = self.perspectives(regions, mode)
            features = self.fusion(regions, perspectives)
        return {
            "attention": attention,
            "regions": regions,
            "perspectives": perspectives,
            "features": features,
            "logits": self.classifiers(features),
        }

    def recurrence(
        self, logits: Array, gaps: Array, starts: Array, opens: Array, backward: bool = False
    ) -> tuple[Array, Array]:
        """The initial state comes before the starts that `opens` marks; others have f = v."""
        memory = self.backward_memory if backward else self.forward_memory
        if memory is None:
            return logits, jnp.zeros_like(logits)
        before = logits
        if len(self.initial_state) and not backward:
            features = {task: self.initial_state[task][...][None, None] for task in QUERIES}
            before = jnp.where(opens[:, None], self.classifiers(features), logits)
        return smoothing.recurrence(logits, gaps, starts, memory, before)

    def smooth_one_way(
        self, logits: Array, gaps: Array, starts: Array, state: Array, backward: bool = False
    ) -> Array:
        """One pass over videos in the order given. Its last row is the state that continues it."""
        return smoothing.scan(state, *self.recurrence(logits, gaps, starts, starts, backward))

    def smooth(
        self, logits: Array, gaps: Array, starts: Array, opens: Array | None = None
    ) -> Array:
        """Smooths whole clips that lie end to end; the first row must be a start.

        `opens` marks the clips that begin a video; by default, all do. Were the initial state to
        open the others too, the network would learn to outshout it, and overshoot on long videos.
        """
        opens = starts if opens is None else opens

        def one_way(logits: Array, gaps: Array, starts: Array, backward: bool) -> Array:
            rows = self.recurrence(logits, gaps, starts, opens, backward)
            return smoothing.scan(jnp.zeros(OUTPUTS), *rows)

        forward = one_way(logits, gaps, starts, False)
        if self.backward_memory is None:
            return forward
        backward = one_way(logits[::-1], *smoothing.reversed_timeline(gaps, starts), True)
        return (forward + backward[::-1]) / 2


def variables(
    module: nnx.Module, kind: type[nnx.Variable] = nnx.Variable
) -> dict[str, nnx.Variable]:
    found = ((path, node) for path, node in nnx.iter_graph(module) if isinstance(node, kind))
    return {"/".join(map(str, path)): variable for path, variable in found}


def weights_of(module: nnx.Module, kind: type[nnx.Variable] = nnx.Variable) -> Weights:
    return {name: variable.get_value() for name, variable in variables(module, kind).items()}


def assemble(spec: ModelSpec, weights: Mapping[str, Any]) -> TwoAspect:
    """The model that holds these weights. They may be tracers, so this works inside jax.jit."""
    model = TwoAspect(spec)
    for name, variable in variables(model).items():
        variable.set_value(weights[name])
    return model
