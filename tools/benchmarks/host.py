"""The host's share of an epoch: the real training loop, around a model that costs nothing."""

import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.ours import paper_config
from twoaspect_jax.inference import programs
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.training import loop
from twoaspect_jax.training.step import Outcome, TrainStep

PAPER_ROWS = {"training": 52_153, "validation": 26_876}  # the training rows have every label


def free_step(_: TrainStep, state: Any, batch: Any, key: Any) -> tuple[Any, Outcome]:
    loss = batch.faces[0, 0, 0, 0].astype(jnp.float32)
    terms = dict.fromkeys(CHALLENGE.tasks, loss)
    return state.replace(step=state.step + 1), Outcome(True, loss, terms, loss, None)


@jax.jit(static_argnums=(0, 3, 4), keep_unused=True)
def free_stages(structure: Any, leaves: Any, faces: Any, names: Any, mirror: bool) -> Any:
    return {"logits": faces[:, 56, : len(CHALLENGE.output_names), 0] / 128 - 1}


def epoch_seconds(root: Path, workdir: Path, epochs: int) -> list[float]:
    """Of each epoch, with loading, validation and saving done as for an accelerator."""
    config, ends = paper_config("inception"), []
    config.data.root, config.train.epochs = str(root), epochs

    class TimedRun(loop.Run):
        def _save(self, *arguments: Any) -> None:
            super()._save(*arguments)
            ends.append(time.perf_counter())

    def compile_and_start(lowered: Any) -> Any:
        compiled = lowered.compile()
        ends.append(time.perf_counter())
        return compiled

    config.eval.batch_size = config.train.batch_size
    with (
        patch.object(TrainStep, "_step", free_step),
        patch.object(programs, "batch_stages", free_stages),
        patch.multiple(loop, Run=TimedRun, compile_step=compile_and_start),
        patch.object(loop, "on_accelerator", lambda: True),
    ):
        loop.train_and_evaluate(config, workdir)
    return np.diff(ends).tolist()
