"""The factor on the loss that lifts float16's gradients out of underflow.

It halves at each overflow and doubles at fixed steps, so it stays just under the highest that
works. Growing by the step's number needs no counter in the state.
"""

import jax.numpy as jnp
from jax import Array

INITIAL, LOWEST, HIGHEST = 2**12, 1, 2**24
GROWTH_INTERVAL = 200  # steps; at the ceiling, one in this many overflows and is skipped


def adjust(scale: Array, finite: Array, step: Array) -> Array:
    grown = jnp.where(step % GROWTH_INTERVAL == 0, 2 * scale, scale)
    return jnp.clip(jnp.where(finite, grown, scale / 2), LOWEST, HIGHEST)
