"""What the predictor compiles: faces to feature maps or stages, and one pass of smoothing.

Each takes a model as jax.tree.flatten gives it, since walking the modules at every call would cost
milliseconds.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from twoaspect_jax.model.assembly import Weights, assemble
from twoaspect_jax.model.backbones import Backbone, find_backbone
from twoaspect_jax.model.folding import fold_batch_norm, tune_for_cpu
from twoaspect_jax.model.network import Stages, TwoAspect
from twoaspect_jax.model.preprocessing import preprocess, to_unit_range
from twoaspect_jax.model.spec import ModelSpec

# On a CPU with AVX-512, they speed up EfficientNet by a fifth. Other devices ignore it.
WIDE_VECTORS: Any = {"xla_cpu_prefer_vector_width": 512}


def for_inference(spec: ModelSpec, weights: Weights, dtype: Any, device: Any) -> TwoAspect:
    return _fold(weights, spec, find_backbone(spec.backbone), dtype, device)


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _fold(weights: Weights, spec: ModelSpec, _: Backbone, dtype: Any, device: Any) -> TwoAspect:
    """The entry is part of the cache's key, since a name can be registered anew."""
    model = assemble(spec, weights, dtype, device=device)
    fold_batch_norm(model)
    # These forms pay only on a CPU, and magnify rounding too much for half precision.
    if device.platform == "cpu" and dtype == jnp.float32:
        tune_for_cpu(model)
    return model


def face_maps(model: TwoAspect, faces: Array, mirror: bool) -> Array:
    """[frames, views, rows, columns, channels]: of each face, and with `mirror` of its image."""
    images = preprocess(to_unit_range(faces), model.spec).astype(model.activations)
    # A face's views lie side by side, and so on one device.
    views = jnp.stack([images, images[:, :, ::-1]], axis=1) if mirror else images[:, None]
    maps = model.feature_map(views.reshape(-1, *images.shape[1:]))
    return maps.reshape(-1, views.shape[1], *maps.shape[1:])


def map_stages(model: TwoAspect, maps: Array) -> Stages:
    """The first view's, but for the logits, which are the mean over the views."""
    stages = model.head(maps.reshape(-1, *maps.shape[2:]))
    by_view = jax.tree.map(lambda x: x.reshape(-1, maps.shape[1], *x.shape[1:]), stages)
    first = jax.tree.map(lambda stage: stage[:, 0], by_view)
    return first | {"logits": by_view["logits"].mean(axis=1)}


@partial(jax.jit, static_argnums=0, compiler_options=WIDE_VECTORS)
def batch_maps(structure: Any, leaves: list[Array], faces: Array) -> Array:
    return face_maps(jax.tree.unflatten(structure, leaves), faces, mirror=False)[:, 0]


@partial(jax.jit, static_argnums=(0, 3, 4), compiler_options=WIDE_VECTORS)
def batch_stages(
    structure: Any, leaves: list[Array], inputs: Array, names: tuple[str, ...], mirror: bool
) -> Stages:
    """`inputs` are uint8 faces, or what face_maps has made of them."""
    model = jax.tree.unflatten(structure, leaves)
    maps = face_maps(model, inputs, mirror) if inputs.dtype == jnp.uint8 else inputs
    stages = map_stages(model, maps)
    return jax.tree.map(lambda stage: stage.astype(jnp.float32), {n: stages[n] for n in names})


@partial(jax.jit, static_argnums=(0, 7))
def smooth_one_way(
    structure: Any,
    leaves: list[Array],
    logits: Array,
    gaps: Array,
    starts: Array,
    opens: Array,
    state: Array,
    backward: bool,
) -> Array:
    model = jax.tree.unflatten(structure, leaves)
    return model.smooth_one_way(logits, gaps, starts, opens, state, backward)
