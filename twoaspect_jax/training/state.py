"""All that a run carries from one step to the next."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx, struct
from ml_collections import ConfigDict

from twoaspect_jax.errors import UserError, abridge
from twoaspect_jax.model.assembly import BACKBONE, Weights, abstract_model, weights_of
from twoaspect_jax.model.spec import ModelSpec
from twoaspect_jax.training import lora, loss_scale
from twoaspect_jax.weights.saved import misfits


class TrainState(struct.PyTreeNode):
    """Every field is replicated on the devices. Their names are those in a checkpoint."""

    step: Any
    params: Weights
    batch_stats: Weights
    frozen: Weights  # a frozen or adapted backbone's weights, and any constant arrays
    ema: Weights  # of params and batch_stats; empty unless train.average_decay is set
    opt_state: optax.OptState
    skipped: Any  # steps whose loss or gradient was not finite
    loss_scale: Any  # lifts float16's gradients out of underflow; unused in other precisions

    @classmethod
    def create(
        cls,
        spec: ModelSpec,
        weights: Weights,
        config: ConfigDict,
        optimizer: optax.GradientTransformation,
    ) -> "TrainState":
        model, factors = abstract_model(spec), {}
        if config.train.lora_rank and not config.model.freeze_backbone:
            factors = lora.initial_factors(model, config.train.lora_rank, config.seed)

        def trained(kind: type[nnx.Variable]) -> Weights:
            names = list(weights_of(model, kind))
            if config.model.freeze_backbone or (factors and kind is nnx.Param):
                names = [name for name in names if not name.startswith(BACKBONE)]
            return {name: weights[name] for name in names}

        params, batch_stats = trained(nnx.Param) | factors, trained(nnx.BatchStat)
        changing = params | batch_stats
        return cls(
            step=np.zeros((), np.int32),
            params=params,
            batch_stats=batch_stats,
            frozen={name: array for name, array in weights.items() if name not in changing},
            ema=changing if config.train.average_decay else {},
            opt_state=jax.tree.map(_as_plain_array, jax.jit(optimizer.init)(params)),
            skipped=np.zeros((), np.int32),
            loss_scale=np.array(loss_scale.INITIAL, np.float32),
        )

    @property
    def model_weights(self) -> Weights:
        """Those that are validated and predicted with."""
        return lora.merge(self.frozen | (self.ema or self.params | self.batch_stats))

    def training_arrays(self) -> Weights:
        """What a checkpoint needs beside model_weights."""
        # Neither LoRA's factors nor the kernels beneath them can be had back from their sums.
        rest = self.replace(frozen={name: self.frozen[name] for name in lora.adapted(self.params)})
        if self.ema:
            rest = rest.replace(ema=lora.factors_in(self.ema))
        else:
            rest = rest.replace(params=lora.factors_in(self.params), batch_stats={})
        return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(rest)}

    def restore(self, training_arrays: Weights) -> "TrainState":
        """Completes a state that was created from a checkpoint's model_weights."""
        shapes = {name: np.shape(array) for name, array in self.training_arrays().items()}
        if unfit := misfits(training_arrays, shapes):
            raise UserError(
                "The latest checkpoint does not fit this run or its optimiser, and was left as it "
                f"is. These arrays are missing, unknown or of another shape:\n{abridge(unfit)}"
            )
        return jax.tree.map_with_path(lambda p, leaf: training_arrays.get(_name(p), leaf), self)


def _as_plain_array(leaf: Any) -> Any:
    """A checkpoint cannot hold a typed random key, and JAX takes the raw one as well."""
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
