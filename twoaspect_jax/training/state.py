"""All that a run carries from one step to the next."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx, struct

from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.model.network import TwoAspect, Weights, variables
from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.training import loss_scale
from twoaspect_jax.weights.saved import BACKBONE, misfits


class TrainState(struct.PyTreeNode):
    step: Any
    params: Weights
    statistics: Weights  # batch norm's running ones
    frozen: Weights
    average: Weights  # of params and statistics; empty unless train.average_decay is set
    adam: optax.ScaleByAdamState
    skipped: Any  # steps whose loss or gradient was not finite
    loss_scale: Any  # lifts float16's gradients out of underflow; unused in other precisions

    @classmethod
    def create(
        cls, spec: ModelSpec, weights: Weights, freeze_backbone: bool, average: bool
    ) -> "TrainState":
        frozen = {n: w for n, w in weights.items() if freeze_backbone and n.startswith(BACKBONE)}
        model = TwoAspect(spec)
        params, statistics = (
            {name: weights[name] for name in variables(model, kind) if name not in frozen}
            for kind in (nnx.Param, nnx.BatchStat)
        )
        zero, moments = np.zeros((), np.int32), jax.tree.map(np.zeros_like, params)
        return cls(
            step=zero,
            params=params,
            statistics=statistics,
            frozen=frozen,
            average=params | statistics if average else {},
            adam=optax.ScaleByAdamState(zero, moments, moments),
            skipped=zero,
            loss_scale=np.array(loss_scale.INITIAL, np.float32),
        )

    @property
    def model_weights(self) -> Weights:
        """Those that are validated and predicted with."""
        return self.frozen | (self.average or self.params | self.statistics)

    def training_arrays(self) -> Weights:
        """What a checkpoint needs beside model_weights."""
        held: dict[str, Any] = {"average": {}} if self.average else {"params": {}, "statistics": {}}
        leaves = jax.tree.leaves_with_path(self.replace(frozen={}, **held))
        return {_name(path): leaf for path, leaf in leaves}

    def restore(self, training_arrays: Weights) -> "TrainState":
        """Completes a state that was created from a checkpoint's model_weights."""
        shapes = {name: np.shape(array) for name, array in self.training_arrays().items()}
        if unfit := misfits(training_arrays, shapes):
            raise UserError(
                "The latest checkpoint does not fit this run, and was left as it is. These arrays "
                f"are missing, unknown or of another shape:\n{abridge(unfit)}"
            )
        return jax.tree.map_with_path(lambda p, leaf: training_arrays.get(_name(p), leaf), self)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
