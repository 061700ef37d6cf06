"""Makes float32 mean float32 on accelerators.

By default JAX rounds the operands of a float32 product: to bf16 on a TPU, and to TF32 on a GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@contextmanager
def products_in(dtype: DTypeLike) -> Iterator[None]:
    """For the matrix products and convolutions traced in a block, or in a decorated function."""
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
        yield
