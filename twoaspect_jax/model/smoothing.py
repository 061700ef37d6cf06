"""Smoothing along time: f[t] = keep[t] * f[t-1] + (1 - keep[t]) * v[t].

The paper smooths task features and then classifies them. Its classifiers are linear and f is a
weighted mean, so smoothing their 22 outputs is the same function, with a state of 22 numbers.
"""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from twoaspect_jax.labels import AUS, TASK_SIZES
from twoaspect_jax.model.layers import constant

Column = TypeVar("Column", Array, np.ndarray)

INITIAL_MU = 5.0
# Frames over which the past fades to 1/e at the start of training. Labels move at such speeds.
INITIAL_SPANS = {"va": [12.0], "expression": [24.0], "au": [1.0] * len(AUS)}


def per_output(values: dict[str, Array]) -> Array:
    """Spreads one value per task, or per AU, over the 22 outputs."""
    return jnp.concatenate([jnp.broadcast_to(values[task], n) for task, n in TASK_SIZES.items()])


class RowMemory(nnx.Module):
    """The paper's: each task keeps mu / (1 + mu) of the last row, however long ago that was."""

    def __init__(self) -> None:
        self.mu = nnx.Dict({task: constant((), INITIAL_MU) for task in TASK_SIZES})

    def keep(self, gaps: Array) -> Array:
        mu = jnp.abs(per_output({task: self.mu[task][...] for task in TASK_SIZES}))
        return jnp.broadcast_to(mu / (1 + mu), (gaps.shape[0], len(mu)))


class TimeMemory(nnx.Module):
    """Keeps exp(-gap / span) of the last row. At equal gaps, mu = 1 / (exp(gap / span) - 1)."""

    def __init__(self) -> None:
        spans = {task: np.log(np.array(span, np.float32)) for task, span in INITIAL_SPANS.items()}
        self.log_span = nnx.Dict({task: nnx.Param(span) for task, span in spans.items()})

    def keep(self, gaps: Array) -> Array:
        log_span = per_output({task: self.log_span[task][...] for task in TASK_SIZES})
        return jnp.exp(-gaps[:, None] * jnp.exp(-log_span))


def recurrence(
    values: Array,  # [frames, 22]
    gaps: Array,  # [frames]: frames since the row before
    starts: Array,  # [frames]: true where a clip or a video begins
    memory: RowMemory | TimeMemory,
    before: Array,  # [frames, 22]: f[-1], read at starts only
) -> tuple[Array, Array]:
    """Gives `fresh` and `keep` of f[t] = fresh[t] + keep[t] * f[t-1]. A start keeps nothing."""
    keep, starts = memory.keep(jnp.where(starts, 1.0, gaps)), starts[:, None]
    return (1 - keep) * values + jnp.where(starts, keep * before, 0), jnp.where(starts, 0, keep)


def advance(last: Array, fresh: Array, keep: Array) -> Array:
    return fresh + keep * jnp.where(keep > 0, last, 0)  # not even a NaN passes a start


def scan(state: Array, fresh: Array, keep: Array) -> Array:
    def step(last: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        smoothed = advance(last, *row)
        return smoothed, smoothed

    # Unrolled, eight rows cost an accelerator one kernel launch.
    return lax.scan(step, state, (fresh, keep), unroll=8)[1]


def reversed_timeline(gaps: Column, starts: Column) -> tuple[Column, Column]:
    """Gaps and starts for the same rows read backwards."""
    following = np.arange(len(gaps), 0, -1) % len(gaps)  # the first row's stands for the end
    return gaps[following], starts[following]
