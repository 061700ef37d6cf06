"""Each kernel's value and gradients against those of the stock layer that it stands behind."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from twoaspect_jax.model import kernels
from twoaspect_jax.model.folding import fold_batch_norm, tune_for_cpu
from twoaspect_jax.model.kernels.transformer import attend_in_pairs
from twoaspect_jax.model.layers import ConvBlock, batch_norm, open_branches
from twoaspect_jax.model.precision import set_dtype

pytestmark = pytest.mark.usefixtures("full_float32")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def random_layer(kind, *arguments, **options):
    layer = nnx.eval_shape(lambda: kind(*arguments, **options, rngs=nnx.Rngs(0)))
    return jax.tree.map(lambda array: 0.5 + rng.random(array.shape, np.float32) * 0.5, layer)


def call(layer, x):
    return layer(x)


def call_installed(layer, x, platform="cpu"):
    kernels.install(layer, SimpleNamespace(platform=platform))
    return layer(x)


def assert_same_value_and_gradients(ours, stock, *arguments, tolerance=5e-5):
    cotangent = normal(*jax.eval_shape(stock, *arguments).shape)

    def both(function, *arguments):
        value, pull_back = jax.vjp(function, *arguments)
        return jax.tree.leaves((value, pull_back(cotangent)))

    results = (jax.jit(partial(both, function))(*arguments) for function in (ours, stock))
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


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
    layer, x = random_layer(nnx.Conv, 4, 6, size, **options), normal(3, 13, 14, 4)
    for platform in ("cpu", "gpu"):
        assert_same_value_and_gradients(partial(call_installed, platform=platform), call, layer, x)


@pytest.mark.parametrize("shape", [(6, 3, 2, 4), (6, 20, 20, 4), (7, 20, 20, 4), (2, 40, 40, 4)])
def test_convolution_of_small_maps_and_of_frames_in_groups(shape):
    layer = random_layer(nnx.Conv, 4, 6, (3, 3))
    assert_same_value_and_gradients(call_installed, call, layer, normal(*shape))


@pytest.mark.parametrize(
    ("size", "options"),
    [((3, 3), {}), ((5, 5), {"strides": 2, "padding": 2}), ((3, 2), {"strides": (3, 2)})],
)
def test_depthwise_convolution(size, options):
    layer = random_layer(nnx.Conv, 4, 4, size, feature_group_count=4, **options)
    assert_same_value_and_gradients(call_installed, call, layer, normal(3, 13, 14, 4))


@pytest.mark.parametrize(
    ("inputs", "outputs", "options"),
    [
        (5, (2, 3), {}),
        ((4, 5), 3, {"axis": (-2, -1)}),
        (4, 3, {"axis": 1}),
        (5, 3, {"batch_axis": {0: 2}}),
    ],
)
def test_linear_layers(inputs, outputs, options):
    layer = random_layer(nnx.LinearGeneral, inputs, outputs, **options)
    assert_same_value_and_gradients(call_installed, call, layer, normal(2, 4, 5))


def test_attention():
    layer = random_layer(nnx.MultiHeadAttention, 2, 8, decode=False, use_bias=False)
    layer = jax.tree.map(lambda array: array - 0.75, layer)
    for mask in (None, np.tri(5, dtype=bool)[None, None]):

        def stock(layer, x, mask=mask):
            return layer(x, mask=mask)

        def ours(layer, x, stock=stock):
            kernels.install(layer, jax.devices()[0])
            assert layer.attention_fn is not nnx.dot_product_attention
            return stock(layer, x)

        assert_same_value_and_gradients(ours, stock, layer, 3 * normal(3, 5, 8))


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (4, 5), (5, 4)])
def test_a_token_added_for_cudnn_changes_nothing(queries, keys):
    ours = partial(attend_in_pairs, implementation="xla")
    arrays = [normal(3, tokens, 2, 8) for tokens in (queries, keys, keys)]
    assert_same_value_and_gradients(ours, nnx.dot_product_attention, *arrays)


@pytest.mark.parametrize("activation", [nnx.relu, nnx.silu, nnx.identity])
def test_batch_norm_and_its_activation(activation):
    def stock(layer, x):
        return activation(layer(x))

    layer, x = random_layer(batch_norm, 7), 2 + normal(4, 5, 6, 7)
    ours = partial(kernels.batch_norm_activate, activation=activation)
    assert_same_value_and_gradients(ours, stock, layer, x)


def test_pooling_before_a_batch_norm_whose_scales_have_either_sign():
    def stock(layer, x):
        return nnx.max_pool(nnx.relu(layer(x)), (3, 3), (2, 2))

    layer, x = random_layer(batch_norm, 7), 2 + normal(4, 9, 12, 7)
    layer.scale = nnx.Param(np.linspace(-1, 2, 7, dtype=np.float32) + 0.1)
    assert_same_value_and_gradients(kernels.batch_norm_max_pool, stock, layer, x)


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


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "form", ["plain", "silu", "depthwise", "pooled", "max", "average", "small"]
)
def test_own_gradients_in_half_precision(form, dtype):
    """Against automatic differentiation in float32, where nothing before a kink is rounded."""
    options = {"silu": {"activation": nnx.silu}, "depthwise": {"groups": 4}}.get(form, {})
    block = random_layer(ConvBlock, 4, 4, (3, 3), **options)
    block.conv.kernel = nnx.Param(rng.integers(-1, 2, block.conv.kernel.shape).astype(np.float32))
    x = rng.integers(-3, 4, (4, 9, 5 if form == "small" else 10, 4)).astype(np.float32)
    max_pool = partial(nnx.max_pool, window_shape=(3, 3), strides=(2, 2))
    average_pool = partial(nnx.avg_pool, window_shape=(3, 3), padding="SAME")
    pools = {
        "max": (kernels.max_pool, max_pool),
        "average": (kernels.average_pool, average_pool),
        "pooled": (nnx.identity, max_pool),
    }
    our_pool, stock_pool = pools.get(form, (nnx.identity, nnx.identity))

    def ours(block, x):
        set_dtype(block, dtype)
        kernels.install(block, jax.devices()[0])
        return our_pool(block(x.astype(dtype), pooled=form == "pooled")).astype(jnp.float32)

    def stock(block, x):
        return stock_pool(block.activation(block.bn(block.conv(x))))

    tolerance = 4 * float(jnp.finfo(dtype).eps)
    assert_same_value_and_gradients(ours, stock, block, x, tolerance=tolerance)


def test_a_cpus_silu():
    block = ConvBlock(1, 1, (1, 1), activation=nnx.silu, rngs=nnx.Rngs(0))
    tune_for_cpu(block)
    x = jnp.append(jnp.linspace(-20, 20, 999), jnp.array([-1e4, 1e4]))
    assert block.activation is not nnx.silu
    np.testing.assert_allclose(block.activation(x), nnx.silu(x), rtol=1e-6, atol=3e-6)


def test_gelu():
    assert_same_value_and_gradients(kernels.gelu, partial(nnx.gelu, approximate=False), normal(99))


@pytest.mark.parametrize("size", [(3, 3), (5, 5), (1, 7), (7, 1)])
@pytest.mark.parametrize("padded", [False, True, "SAME"])
def test_folding_and_winograd(size, padded):
    def folded(block, x):
        fold_batch_norm(block)
        tune_for_cpu(block)
        return block(x)

    block, x = random_layer(ConvBlock, 4, 6, size, padded=padded), normal(2, 13, 14, 4)
    block.eval()
    found, wanted = (jax.jit(function)(block, x) for function in (folded, call))
    np.testing.assert_allclose(found, wanted, rtol=0, atol=5e-5 * wanted.max())
