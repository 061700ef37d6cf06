"""The programs that training and the predictor run, lowered for given devices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.stages import Lowered
from ml_collections import ConfigDict

from twoaspect_jax.devices import choose_precision, shapes_of, shardings
from twoaspect_jax.inference.predictor import choose_batch_size
from twoaspect_jax.inference.programs import batch_stages, for_inference
from twoaspect_jax.model.assembly import abstract_model, weights_of
from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.training.batches import Batch
from twoaspect_jax.training.state import TrainState
from twoaspect_jax.training.step import TrainStep

TOTAL_STEPS = 10_000  # only a constant in the schedule


def lower_train_step(spec: ModelSpec, config: ConfigDict, devices: Sequence[Any]) -> Lowered:
    step = TrainStep(spec, config, {}, TOTAL_STEPS, devices)
    create = partial(TrainState.create, spec, config=config, optimizer=step.optimizer)
    return step.lower(jax.eval_shape(create, weights_of(abstract_model(spec))))


def lower_inference(spec: ModelSpec, config: ConfigDict, devices: Sequence[Any]) -> Lowered:
    replicated, sharded = shardings(devices)
    dtype = choose_precision(config.train.precision, devices[0])
    fold = partial(for_inference, spec, dtype=dtype, device=devices[0])
    leaves, structure = jax.tree.flatten(jax.eval_shape(fold, weights_of(abstract_model(spec))))
    frames = choose_batch_size(config.eval.batch_size, devices, spec.image_size)
    batch = Batch.abstract(frames, spec.label_set)
    leaves, faces = shapes_of(leaves, replicated), shapes_of(batch.faces, sharded)
    return batch_stages.lower(structure, leaves, faces, ("logits",), config.eval.mirror)
