"""Smoothing along time: f[t] = keep[t] * f[t-1] + (1 - keep[t]) * v[t].

The paper smooths task features and then classifies them. Its classifiers are linear and f is a
weighted mean, so smoothing their logits is the same function, with one row of logits as its state.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from twoaspect_jax.labels import LabelSet
from twoaspect_jax.model.interaction import feature_counts

INITIAL_MU = 5.0
# Frames over which the past fades to 1/e at the start of training. Labels move at such speeds.
INITIAL_SPANS = {"va": 12.0, "expression": 24.0, "au": 1.0}


def span_of(mu: Any) -> Any:
    """The span at which a TimeMemory keeps as much of the frame before as a RowMemory does."""
    return 1 / np.log1p(1 / np.maximum(np.abs(mu), 1e-30))


def per_output(values: nnx.Dict, label_set: LabelSet) -> Array:
    """Spreads one value per task, or per AU, over the outputs."""
    sizes = {task: len(label_set.names_of(task)) for task in label_set.tasks}
    return jnp.concatenate([jnp.broadcast_to(values[task][...], n) for task, n in sizes.items()])


class RowMemory(nnx.Module):
    """The paper's: each task keeps mu / (1 + mu) of the last row, however long ago that was."""

    def __init__(self, label_set: LabelSet):
        self.label_set = label_set
        self.mu = nnx.Dict({task: nnx.Param(jnp.float32(INITIAL_MU)) for task in label_set.tasks})

    def keep(self, gaps: Array) -> Array:
        mu = jnp.abs(per_output(self.mu, self.label_set))
        return jnp.broadcast_to(mu / (1 + mu), (gaps.shape[0], len(mu)))


class TimeMemory(nnx.Module):
    """Keeps exp(-gap / span) of the last row. At equal gaps, mu = 1 / (exp(gap / span) - 1)."""

    def __init__(self, label_set: LabelSet):
        self.label_set = label_set
        self.log_span: nnx.Dict = nnx.Dict()
        for task, count in feature_counts(label_set).items():
            spans = jnp.full(count, INITIAL_SPANS[task], jnp.float32)
            self.log_span[task] = nnx.Param(jnp.log(spans))

    def keep(self, gaps: Array) -> Array:
        log_span = per_output(self.log_span, self.label_set)
        return jnp.exp(-gaps[:, None] * jnp.exp(-log_span))


def recurrence(
    values: Array,  # [frames, outputs]
    gaps: Array,  # [frames]: frames since the row before
    starts: Array,  # [frames]: true where a clip or a video begins
    memory: RowMemory | TimeMemory,
    before: Array,  # [frames, outputs]: f[-1], read at starts only
) -> tuple[Array, Array]:
    """Gives `fresh` and `keep` of f[t] = fresh[t] + keep[t] * f[t-1]. A start keeps nothing."""
    keep = memory.keep(jnp.where(starts, 1.0, gaps))
    starts = starts[:, None]
    fresh = (1 - keep) * values + jnp.where(starts, keep * before, 0)
    return fresh, jnp.where(starts, 0, keep)


def advance(last: Array, fresh: Array, keep: Array) -> Array:
    return fresh + keep * jnp.where(keep > 0, last, 0)  # not even a NaN passes a start


def scan(state: Array, fresh: Array, keep: Array) -> Array:
    def step(last: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        smoothed = advance(last, *row)
        return smoothed, smoothed

    # Unrolled, eight rows cost an accelerator one kernel launch.
    return lax.scan(step, state, (fresh, keep), unroll=8)[1]


def smooth_clips[Column: (Array, np.ndarray)](
    one_way: Callable[..., Column], logits: Column, gaps: Column, starts: Column, two_way: bool
) -> Column:
    """A forward pass over clips that lie end to end, or its mean with a backward one."""
    forward = one_way(logits, gaps, starts, backward=False)
    if not two_way:
        return forward
    # Read backwards, a row takes the gap and the start of the one that followed it. The last row
    # takes the first one's, which is a start.
    following = np.arange(len(gaps), 0, -1) % len(gaps)
    backward = one_way(logits[::-1], gaps[following], starts[following], backward=True)
    return (forward + backward[::-1]) / 2
