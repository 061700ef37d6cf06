"""The programs that training and the predictor run, lowered for given devices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from jax.stages import Lowered
from ml_collections import ConfigDict

from twoaspect_jax.devices import choose_precision, shardings
from twoaspect_jax.inference.predictor import batch_logits, choose_batch_size, for_inference
from twoaspect_jax.labels import FACE_SIZE, LABEL_AU
from twoaspect_jax.training.losses import ClassWeights
from twoaspect_jax.training.state import TrainState
from twoaspect_jax.training.step import Batch, Losses, make_train_step
from twoaspect_jax.weights.saved import SavedModel

TOTAL_STEPS = 10_000  # only a constant in the schedule


def lower_train_step(model: SavedModel, config: ConfigDict, devices: Sequence[Any]) -> Lowered:
    copied, by_frame = shardings(devices)
    step = make_train_step(model.spec, config, ClassWeights(), TOTAL_STEPS, devices)
    state = TrainState.create(
        model.spec, model.weights, config.model.freeze_backbone, config.train.average_decay > 0
    )
    state, losses, key = _shapes((state, Losses.empty(), jax.random.PRNGKey(0)), copied)
    return step.lower(state, losses, _shapes(_batch(config.train.batch_size), by_frame), key)


def lower_inference(model: SavedModel, config: ConfigDict, devices: Sequence[Any]) -> Lowered:
    copied, by_frame = shardings(devices)
    dtype = choose_precision(config.train.precision, devices[0])
    fold = partial(for_inference, model.spec, dtype=dtype, platform=devices[0].platform)
    leaves, structure = jax.tree.flatten(jax.eval_shape(fold, model.weights))
    faces = _batch(choose_batch_size(config.eval.batch_size, devices)).faces
    return batch_logits.lower(
        structure, _shapes(leaves, copied), _shapes(faces, by_frame), dtype, config.eval.mirror
    )


def _batch(frames: int) -> Batch:
    return Batch(
        faces=np.zeros((frames, FACE_SIZE, FACE_SIZE, 3), np.uint8),
        labels=np.zeros((frames, LABEL_AU.stop), np.float32),
        gaps=np.zeros(frames, np.float32),
        starts=np.zeros(frames, bool),
        opens=np.zeros(frames, bool),
    )


def _shapes(tree: Any, sharding: Sharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
