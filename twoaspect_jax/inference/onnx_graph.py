"""The model as an ONNX graph: faces and the smoothing state in, outputs and the state out."""

import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.inference.predictor import ensemble_weights, to_outputs
from twoaspect_jax.inference.programs import face_stages
from twoaspect_jax.labels import FACE_SIZE
from twoaspect_jax.model.assembly import assemble
from twoaspect_jax.model.folding import fold_batch_norm
from twoaspect_jax.model.smoothing import advance
from twoaspect_jax.weights.saved import SavedModel


def onnx_graph(saved: SavedModel) -> bytes:
    """One call is one frame of any number of people, each with a state of their own."""
    try:
        import jax2onnx
    except ImportError:
        raise UserError("--onnx needs the `onnx` extra; install it and try again.") from None
    model = assemble(saved.spec, jax.device_put(saved.weights))
    fold_batch_norm(model, use_winograd=False)
    label_set = saved.spec.label_set

    def step(faces: Array, state: Array, gaps: Array, starts: Array) -> tuple[Array, Array]:
        logits = face_stages(model, faces, saved.mirror)["logits"]
        state = advance(state, *model.recurrence(logits, gaps, starts, opens=starts))
        return to_outputs(state, label_set) * ensemble_weights([saved]), state

    (people,) = jax.export.symbolic_shape("N")
    inputs = {
        "faces": jax.ShapeDtypeStruct((people, FACE_SIZE, FACE_SIZE, 3), jnp.uint8),
        "state": jax.ShapeDtypeStruct((people, len(label_set.output_names)), jnp.float32),
        "gaps": jax.ShapeDtypeStruct((people,), jnp.float32),
        "starts": jax.ShapeDtypeStruct((people,), jnp.bool_),
    }
    primitives = _as_primitives(step, list(inputs.values()))
    names = {"input_names": list(inputs), "output_names": ["outputs", "next_state"]}
    try:
        graph = jax2onnx.to_onnx(primitives, list(inputs.values()), **names)
    except Exception as error:  # each of its converters has its own
        raise UserError(
            f"jax2onnx cannot convert a model on the backbone {saved.spec.backbone}: "
            f"{one_line(error)}\nWrite that step in another way, or export without --onnx."
        ) from error
    graph.metadata_props.add(key="outputs", value=json.dumps(label_set.output_names))
    return graph.SerializeToString()


def _as_primitives(step: Callable[..., Any], inputs: list[Any]) -> Callable[..., list[Array]]:
    """The same function, traced beforehand.

    jax2onnx swaps Flax's layers for its own, which refuse some ordinary arguments. This way, a
    user's backbone shows it nothing but JAX's primitives.
    """
    with jax.disable_jit():  # so that each pad is at the top level
        traced = jax.make_jaxpr(step)(*inputs)

    def evaluate(*arrays: Array) -> list[Array]:
        program = traced.jaxpr
        variables: list[Any] = [*program.constvars, *program.invars]
        values = dict(zip(variables, (*traced.consts, *arrays), strict=True))
        for equation in program.eqns:
            operands = [x.val if isinstance(x, Literal) else values[x] for x in equation.invars]
            values.update(zip(equation.outvars, _apply(equation, operands), strict=True))
        return [values[result] for result in program.outvars]

    return evaluate


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "pad":  # with N open, jax2onnx converts jnp.pad but not the primitive
        (array, value), edges = operands, params["padding_config"]
        if all(low >= 0 and high >= 0 and not interior for low, high, interior in edges):
            return [jnp.pad(array, [edge[:2] for edge in edges], constant_values=value)]
    if primitive.name == "custom_jvp_call" and params["call_jaxpr"].debug_info.func_name == "relu":
        return [jax.nn.relu(*operands)]  # runtimes fuse a Relu into a Conv, but not a Max
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]
