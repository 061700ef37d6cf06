"""Between the NNX model and its weights, which are kept as one flat dictionary by path."""

from collections.abc import Collection, Mapping
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from twoaspect_jax.model import kernels
from twoaspect_jax.model.backbones import Backbone, find_backbone
from twoaspect_jax.model.network import TwoAspect
from twoaspect_jax.model.spec import ModelSpec

Weights = dict[str, Any]  # arrays by path, such as "classifiers/va/kernel"

BACKBONE = "backbone/"  # how the paths of the backbone's weights begin
SAVED = nnx.Not(nnx.RngState)  # parameters, batch statistics and any constant arrays


def path_name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def weights_of(module: nnx.Module, kind: nnx.filterlib.Filter = SAVED) -> Weights:
    state = nnx.to_flat_state(nnx.as_pure(nnx.state(module, kind)))
    return {path_name(path): array for path, array in state}


def abstract_model(spec: ModelSpec) -> TwoAspect:
    """With shapes in place of arrays. It is shared, so do not change it."""
    return _abstract_model(spec, find_backbone(spec.backbone))


@lru_cache(32)
def _abstract_model(spec: ModelSpec, _: Backbone) -> TwoAspect:
    """The entry is part of the cache's key, since a name can be registered anew."""
    return nnx.eval_shape(lambda: _construct(spec, 0))


def _construct(spec: ModelSpec, seed: int | Array) -> TwoAspect:
    model = TwoAspect(spec, rngs=nnx.Rngs(seed))
    # While it is traced, Flax takes an array outside a Variable for a static attribute.
    for _, module in list(nnx.iter_modules(model)):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(module, name, nnx.data(value))
    return model


def random_weights(spec: ModelSpec, seed: int, given: Collection[str] = ()) -> Weights:
    """Seeded initial weights, less those that are `given`, which are never drawn."""
    drawn = _draw(spec, find_backbone(spec.backbone), frozenset(given), jax.random.key(seed))
    return jax.device_get(drawn)


# It runs once, and optimising it would take seconds.
@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options={"xla_backend_optimization_level": 0})
def _draw(spec: ModelSpec, _: Backbone, given: frozenset[str], key: Array) -> Weights:
    weights = weights_of(_construct(spec, key))
    return {name: array for name, array in weights.items() if name not in given}


def assemble(
    spec: ModelSpec,
    weights: Mapping[str, Any],
    dtype: DTypeLike = jnp.float32,
    dropout_key: Array | None = None,
    device: Any = None,
) -> TwoAspect:
    """The model with these weights, in eval() mode. They may be tracers, as inside jax.jit.

    It has the kernels for `device`, or for the default one.
    """
    graph, abstract = nnx.split(abstract_model(spec))
    saved, streams = nnx.filter_state(abstract, SAVED), nnx.filter_state(abstract, nnx.RngState)
    state = {path: weights[path_name(path)] for path, _ in nnx.to_flat_state(saved)}
    key = jax.random.key(0) if dropout_key is None else dropout_key
    for index, (path, part) in enumerate(nnx.to_flat_state(streams)):
        if isinstance(part, nnx.RngKey):
            state[path] = jax.random.fold_in(key, index)
        else:
            state[path] = jnp.zeros(part.shape, part.dtype)
    model = nnx.merge(graph, nnx.traversals.unflatten_mapping(state))
    model.set_precision(dtype)
    kernels.install(model, device or jax.local_devices()[0])
    model.eval()
    return model
