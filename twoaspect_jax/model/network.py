"""The Two-Aspect model. Every variant is a setting of this one class."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import LabelSet
from twoaspect_jax.model import smoothing
from twoaspect_jax.model.backbones import find_backbone
from twoaspect_jax.model.interaction import Perspectives, QueryFusion, SMMFusion, TaskFeatures
from twoaspect_jax.model.layers import linear, pytorch_init
from twoaspect_jax.model.precision import products_in, set_dtype
from twoaspect_jax.model.regions import AttentionPooling, RegionAttention, RegionEncoders
from twoaspect_jax.model.spec import ModelSpec

Stages = dict[str, Any]  # docs/extending.md lists them


def stage_names(spec: ModelSpec) -> list[str]:
    regions = ["attention", "regions", "perspectives"] if spec.interaction != "none" else []
    return ["feature_map", "pooled", *regions, "features", "logits"]


class AUClassifier(nnx.Module):
    """A linear layer in which AU i reads feature i alone."""

    def __init__(self, width: int, aus: int, *, rngs: nnx.Rngs):
        self.kernel = nnx.Param(pytorch_init(width)(rngs.params(), (aus, width)))
        self.bias = nnx.Param(pytorch_init(width)(rngs.params(), (aus,)))

    def __call__(self, features: Array) -> Array:
        return (features * self.kernel[...]).sum(axis=-1) + self.bias[...]


class Classifiers(nnx.Module):
    def __init__(self, width: int, label_set: LabelSet, *, rngs: nnx.Rngs):
        self.tasks = label_set.tasks
        for task in self.tasks:
            layer = AUClassifier if task == "au" else linear
            setattr(self, task, layer(width, len(label_set.names_of(task)), rngs=rngs))

    @products_in(jnp.float32)
    def __call__(self, features: TaskFeatures) -> Array:
        """Gives [frames, outputs] logits; valence and arousal are unclipped."""
        logits = [
            getattr(self, task)(features[task] if task == "au" else features[task][:, 0])
            for task in self.tasks
        ]
        return jnp.concatenate(logits, axis=-1)


class TwoAspect(nnx.Module):
    """images -> backbone -> regions -> perspectives -> task features -> logits | smoothing

    Calling it runs all up to the logits, which sees each frame alone and has no state. `smooth`
    runs along time. As with any NNX module, train() and eval() switch batch norm and dropout.
    """

    def __init__(self, spec: ModelSpec, *, rngs: nnx.Rngs):
        entry, label_set = find_backbone(spec.backbone), spec.label_set
        self.spec, self.channels = spec, entry.channels
        self.backbone: Any = entry.create(spec, rngs)
        self.activations: DTypeLike = jnp.float32

        width = entry.channels
        if spec.interaction != "none":
            width = spec.region_width
            if spec.region_pooling == "attention":
                self.pooling = AttentionPooling(entry.channels, spec.regions, width, rngs=rngs)
            else:
                self.attention = RegionAttention(entry.channels, spec.regions, rngs=rngs)
                self.encoders = RegionEncoders(entry.channels, spec.regions, width, rngs=rngs)
            self.perspectives = Perspectives(spec, rngs=rngs)
            fusion = SMMFusion if spec.interaction == "smm" else QueryFusion
            self.fusion = fusion(spec, rngs=rngs)
        self.classifiers = Classifiers(width, label_set, rngs=rngs)

        memory = smoothing.TimeMemory if spec.time_aware else smoothing.RowMemory
        self.forward_memory = memory(label_set) if spec.smoothing != "none" else None
        self.backward_memory = memory(label_set) if spec.smoothing == "bts" else None
        opened = label_set.tasks if spec.initial_state and spec.smoothing != "none" else ()
        self.initial_state = nnx.Dict({task: nnx.Param(jnp.ones(width)) for task in opened})

    def set_precision(self, dtype: DTypeLike) -> None:
        """Of the activations up to the regions' pooling. All that follows is float32."""
        self.activations = dtype
        for name in ("backbone", "attention", "encoders", "pooling"):
            if hasattr(self, name):
                set_dtype(getattr(self, name), dtype)

    def __call__(self, images: Array) -> Stages:
        """Preprocessed images to unsmoothed "logits", with the stages on the way by name."""
        return self.head(self.feature_map(images))

    def feature_map(self, images: Array) -> Array:
        with products_in(self.activations):
            feature_map = self.backbone(images.astype(self.activations))
        shape = feature_map.shape
        if len(shape) != 4 or shape[-1] != self.channels:
            raise UserError(
                f"The backbone {self.spec.backbone} gives the shape {list(shape)}; it must be "
                f"[frames, rows, columns, {self.channels}], as its entry's `channels` says."
            )
        return feature_map.astype(self.activations)

    def head(self, feature_map: Array) -> Stages:
        pooled = feature_map.mean(axis=(1, 2), dtype=jnp.float32)
        stages: Stages = {"feature_map": feature_map, "pooled": pooled}
        if self.spec.interaction == "none":
            features = dict.fromkeys(self.spec.label_set.tasks, pooled[:, None])
        else:
            with products_in(self.activations):
                attention, regions = self._regions(feature_map)
            with products_in(jnp.float32):
                perspectives = self.perspectives(regions)
                features = self.fusion(regions, perspectives)
            stages |= {"attention": attention, "regions": regions, "perspectives": perspectives}
        return stages | {"features": features, "logits": self.classifiers(features)}

    def _regions(self, feature_map: Array) -> tuple[Array, Array]:
        if self.spec.region_pooling == "attention":
            return self.pooling(feature_map)
        attention = self.attention(feature_map)
        return attention, self.encoders(feature_map, attention)

    def recurrence(
        self, logits: Array, gaps: Array, starts: Array, opens: Array, backward: bool = False
    ) -> tuple[Array, Array]:
        """The initial state comes before the starts that `opens` marks; others have f = v."""
        memory = self.backward_memory if backward else self.forward_memory
        if memory is None:
            return logits, jnp.zeros_like(logits)
        before = logits
        if len(self.initial_state) and not backward:
            features = {task: state[...][None, None] for task, state in self.initial_state.items()}
            before = jnp.where(opens[:, None], self.classifiers(features), logits)
        return smoothing.recurrence(logits, gaps, starts, memory, before)

    def smooth_one_way(
        self, logits: Array, gaps: Array, starts: Array, opens: Array, state: Array, backward: bool
    ) -> Array:
        """One pass in the order given. Its last row is the `state` that continues it."""
        return smoothing.scan(state, *self.recurrence(logits, gaps, starts, opens, backward))

    def smooth(
        self, logits: Array, gaps: Array, starts: Array, opens: Array | None = None
    ) -> Array:
        """Smooths whole clips that lie end to end; the first row must be a start.

        `opens` marks the clips that begin a video; by default, all do. Were the initial state to
        open the others too, the network would learn to outshout it, and overshoot on long videos.
        """
        opens = starts if opens is None else opens
        one_way = partial(self.smooth_one_way, opens=opens, state=jnp.zeros(logits.shape[-1]))
        return smoothing.smooth_clips(one_way, logits, gaps, starts, self.spec.smoothing == "bts")
