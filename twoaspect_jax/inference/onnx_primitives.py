"""Rewrites a function in the primitives that jax2onnx converts well."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from twoaspect_jax.model.kernels.pooling import windows

# jax2onnx would pool over all four axes, which ONNX Runtime cannot run.
POOLS: dict[str, Any] = {
    "reduce_window_max": (lax.max, -jnp.inf),
    "reduce_window_sum": (lax.add, 0),
}


def as_primitives(step: Callable[..., Any], inputs: list[Any]) -> Callable[..., list[Array]]:
    """The same function, traced beforehand.

    jax2onnx swaps Flax's layers for its own, which refuse some ordinary arguments. This way, a
    user's backbone shows it nothing but JAX's primitives.
    """
    with jax.disable_jit():  # so that each pad is at the top level
        traced = jax.make_jaxpr(step)(*inputs)

    return lambda *arrays: _evaluate(traced, arrays)


def _evaluate(traced: Any, arrays: Sequence[Array]) -> list[Array]:
    program = traced.jaxpr
    variables: list[Any] = [*program.constvars, *program.invars]
    values = dict(zip(variables, (*traced.consts, *arrays), strict=True))
    for equation in program.eqns:
        operands = [x.val if isinstance(x, Literal) else values[x] for x in equation.invars]
        values.update(zip(equation.outvars, _apply(equation, operands), strict=True))
    return [values[result] for result in program.outvars]


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "optimization_barrier":  # a hint to XLA alone
        return operands
    if primitive.name == "custom_vjp_call":  # its own gradient is of no use here, and it may pad
        return _evaluate(params["call_jaxpr"], operands)
    if primitive.name == "pad":  # with N open, jax2onnx converts jnp.pad but not the primitive
        (array, value), edges = operands, params["padding_config"]
        if all(low >= 0 and high >= 0 and not interior for low, high, interior in edges):
            return [jnp.pad(array, [edge[:2] for edge in edges], constant_values=value)]
    if primitive.name in POOLS and _is_plain_pool(params):
        combine, filler = POOLS[primitive.name]
        padded = jnp.pad(operands[0], params["padding"], constant_values=filler)
        size, strides = params["window_dimensions"][1:3], params["window_strides"][1:3]
        return [reduce(combine, windows(padded, size, strides))]
    if primitive.name == "custom_jvp_call" and params["call_jaxpr"].debug_info.func_name == "relu":
        return [jax.nn.relu(*operands)]  # runtimes fuse a Relu into a Conv, but not a Max
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _is_plain_pool(params: dict[str, Any]) -> bool:
    """Over the rows and columns of [frames, rows, columns, channels], without dilation."""
    size, strides = params["window_dimensions"], params["window_strides"]
    dilations = *params["base_dilation"], *params["window_dilation"]
    return len(size) == 4 and {size[0], size[3], strides[0], strides[3], *dilations} == {1}
