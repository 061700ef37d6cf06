"""Each kernel's value and gradients against those of the stock layer that it stands behind."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from twoaspect_jax.model import kernels
from twoaspect_jax.model.folding import fold_batch_norm
from twoaspect_jax.model.layers import ConvBlock, batch_norm, open_branches

pytestmark = pytest.mark.usefixtures("full_float32")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def random_layer(kind, *arguments, **options):
    layer = nnx.eval_shape(lambda: kind(*arguments, **options, rngs=nnx.Rngs(0)))
    return jax.tree.map(lambda array: 0.5 + rng.random(array.shape, np.float32) * 0.5, layer)


def call(layer, x):
    return layer(x)


def call_installed(layer, x):
    kernels.install(layer)
    return layer(x)


def assert_same_value_and_gradients(ours, stock, *arguments):
    cotangent = normal(*jax.eval_shape(stock, *arguments).shape)

    def both(function, *arguments):
        value, pull_back = jax.vjp(function, *arguments)
        return jax.tree.leaves((value, pull_back(cotangent)))

    results = (jax.jit(partial(both, function))(*arguments) for function in (ours, stock))
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=5e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((1, 1), {}),
        ((1, 1), {"strides": 2}),
        ((3, 3), {"padding": "VALID"}),
        ((3, 3), {"padding": 3}),
        ((3, 3), {"strides": 2}),  # pads one side only
        ((2, 2), {}),
        ((4, 3), {"strides": (4, 3), "padding": "VALID"}),
        ((1, 2), {"strides": (1, 2)}),
        ((7, 1), {"padding": (3, 0)}),
        ((3, 3), {"feature_group_count": 2}),
        ((3, 3), {"kernel_dilation": 2}),
    ],
)
def test_convolution(size, options):
    layer = random_layer(nnx.Conv, 4, 6, size, **options)
    assert_same_value_and_gradients(call_installed, call, layer, normal(3, 13, 14, 4))


@pytest.mark.parametrize(
    ("size", "options"),
    [((3, 3), {}), ((5, 5), {"strides": 2, "padding": 2}), ((3, 2), {"strides": (3, 2)})],
)
def test_depthwise_convolution(size, options):
    layer = random_layer(nnx.Conv, 4, 4, size, feature_group_count=4, **options)
    assert_same_value_and_gradients(call_installed, call, layer, normal(3, 13, 14, 4))


def test_attention():
    layer = random_layer(nnx.MultiHeadAttention, 2, 8, decode=False, use_bias=False)
    layer = jax.tree.map(lambda array: array - 0.75, layer)
    for mask in (None, np.tri(5, dtype=bool)[None, None]):

        def stock(layer, x, mask=mask):
            return layer(x, mask=mask)

        def ours(layer, x, stock=stock):
            kernels.install(layer)
            assert layer.attention_fn is not nnx.dot_product_attention
            return stock(layer, x)

        assert_same_value_and_gradients(ours, stock, layer, 3 * normal(3, 5, 8))


@pytest.mark.parametrize("activation", [nnx.relu, nnx.silu, nnx.identity])
def test_batch_norm_and_its_activation(activation):
    def stock(layer, x):
        return activation(layer(x))

    layer, x = random_layer(batch_norm, 7), 2 + normal(4, 5, 6, 7)
    ours = partial(kernels.batch_norm_activate, activation=activation)
    assert_same_value_and_gradients(ours, stock, layer, x)


def test_branches_opened_together():
    def ours(blocks, x):
        return jnp.concatenate(open_branches(x, *blocks[:2], after_pool=blocks[2]), axis=-1)

    def stock(blocks, x):
        inputs = x, x, nnx.avg_pool(x, (3, 3), padding="SAME")
        return jnp.concatenate(list(map(call, blocks, inputs)), axis=-1)

    blocks = [random_layer(ConvBlock, 4, width, (1, 1)) for width in (2, 5, 3)]
    assert_same_value_and_gradients(ours, stock, blocks, normal(2, 6, 6, 4))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("ties", [False, True])
def test_max_pool(size, ties):
    x = normal(2, 9, 12, 3)
    stock = partial(nnx.max_pool, window_shape=(size, size), strides=(2, 2))
    assert_same_value_and_gradients(
        lambda x: kernels.max_pool(x, size), stock, x.round() if ties else x
    )


def test_gelu():
    assert_same_value_and_gradients(kernels.gelu, partial(nnx.gelu, approximate=False), normal(99))


@pytest.mark.parametrize("size", [(3, 3), (5, 5), (1, 7), (7, 1)])
@pytest.mark.parametrize("padded", [False, True])
def test_folding_and_winograd(size, padded):
    def folded(block, x):
        fold_batch_norm(block, use_winograd=True)
        return block(x)

    block, x = random_layer(ConvBlock, 4, 6, size, padded=padded), normal(2, 13, 14, 4)
    block.eval()
    found, wanted = (jax.jit(function)(block, x) for function in (folded, call))
    np.testing.assert_allclose(found, wanted, rtol=0, atol=5e-5 * wanted.max())
