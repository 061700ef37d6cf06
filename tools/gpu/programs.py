"""The programs that training and the predictor run, lowered for given devices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import Sharding
from jax.stages import Lowered
from ml_collections import ConfigDict

from twoaspect_jax.devices import choose_precision, shardings
from twoaspect_jax.inference.predictor import choose_batch_size
from twoaspect_jax.inference.programs import batch_stages, for_inference
from twoaspect_jax.model.assembly import abstract_model, weights_of
from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.training.batches import Batch
from twoaspect_jax.training.state import TrainState
from twoaspect_jax.training.step import TrainStep

TOTAL_STEPS = 10_000  # only a constant in the schedule


def lower_train_step(spec: ModelSpec, config: ConfigDict, devices: Sequence[Any]) -> Lowered:
    replicated, sharded = shardings(devices)
    step = TrainStep(spec, config, {}, TOTAL_STEPS, devices)
    create = partial(TrainState.create, spec, config=config, optimizer=step.optimizer)
    state = jax.eval_shape(create, weights_of(abstract_model(spec)))
    state, key = _shapes((state, jax.random.PRNGKey(0)), replicated)
    batch = _shapes(Batch.abstract(config.train.batch_size, spec.label_set), sharded)
    return step.jitted.lower(state, batch, key)


def lower_inference(spec: ModelSpec, config: ConfigDict, devices: Sequence[Any]) -> Lowered:
    replicated, sharded = shardings(devices)
    dtype = choose_precision(config.train.precision, devices[0])
    fold = partial(for_inference, spec, dtype=dtype, platform=devices[0].platform)
    leaves, structure = jax.tree.flatten(jax.eval_shape(fold, weights_of(abstract_model(spec))))
    batch = Batch.abstract(choose_batch_size(config.eval.batch_size, devices), spec.label_set)
    leaves, faces = _shapes(leaves, replicated), _shapes(batch.faces, sharded)
    return batch_stages.lower(structure, leaves, faces, ("logits",), config.eval.mirror)


def _shapes(tree: Any, sharding: Sharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
