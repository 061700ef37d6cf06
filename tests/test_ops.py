"""Hand-written gradients and fast formulations against the plain ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from twoaspect_jax.model import ops

pytestmark = pytest.mark.usefixtures("full_float32")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def assert_same_value_and_gradients(ours, plain, *arguments):
    cotangent = normal(*jax.eval_shape(plain, *arguments).shape)

    def both(function, *arguments):
        value, pull_back = jax.vjp(function, *arguments)
        return value, *pull_back(cotangent)

    results = (jax.jit(partial(both, function))(*arguments) for function in (ours, plain))
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=5e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [
        ((1, 1), 1, (0, 0)),
        ((3, 3), 1, (0, 0)),
        ((3, 3), 1, (1, 1)),
        ((3, 3), 2, (0, 0)),
        ((3, 3), 2, (1, 1)),
        ((5, 5), 1, (2, 2)),
        ((1, 7), 1, (0, 3)),
        ((7, 1), 1, (3, 0)),
    ],
)
def test_convolution(size, stride, padding):
    ours, plain = (
        partial(f, stride=stride, padding=padding) for f in (ops.convolve, ops.plain_convolve)
    )
    assert_same_value_and_gradients(ours, plain, normal(3, 13, 14, 5), normal(*size, 5, 6))


def test_batch_norm_and_relu():
    def plain(x, scale, bias):
        return jax.nn.relu(
            (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-3) * scale + bias
        )

    def ours(x, scale, bias):
        return ops.normalise_relu(x, scale, bias, 1e-3)[0]

    assert_same_value_and_gradients(ours, plain, 2 + normal(4, 5, 6, 7), normal(7), normal(7))


@pytest.mark.parametrize("ties", [False, True])
def test_max_pool(ties):
    def plain(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")

    x = normal(2, 9, 12, 3)
    assert_same_value_and_gradients(ops.max_pool, plain, x.round() if ties else x)


def test_average_pool_counts_its_padding():
    pooled = ops.average_pool(jnp.ones((1, 3, 3, 1)))[0, ..., 0]
    np.testing.assert_allclose(9 * pooled, [[4, 6, 4], [6, 9, 6], [4, 6, 4]], rtol=1e-6)
