"""The model as an ONNX graph: faces and the smoothing state in, outputs and the state out."""

import jax
import jax.numpy as jnp
from jax import Array

from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.predictor import face_logits, output_shares, to_outputs
from twoaspect_jax.labels import FACE_SIZE, OUTPUTS
from twoaspect_jax.model.layers import fold_batch_norm
from twoaspect_jax.model.network import assemble
from twoaspect_jax.model.smoothing import advance
from twoaspect_jax.weights.saved import SavedModel


def onnx_graph(saved: SavedModel) -> bytes:
    """One call is one frame of any number of people, each with a state of their own."""
    try:
        import jax2onnx
    except ImportError:
        raise UserError("--onnx needs the `onnx` extra; install it and try again.") from None
    model = assemble(saved.spec, jax.device_put(saved.weights))
    fold_batch_norm(model, tiled=False)

    def step(faces: Array, state: Array, gaps: Array, starts: Array) -> tuple[Array, Array]:
        logits = face_logits(model, faces, jnp.float32, saved.mirror)
        state = advance(state, *model.recurrence(logits, gaps, starts, opens=starts))
        return to_outputs(state) * output_shares([saved]), state

    inputs = {
        "faces": jax.ShapeDtypeStruct(("N", FACE_SIZE, FACE_SIZE, 3), jnp.uint8),
        "state": jax.ShapeDtypeStruct(("N", OUTPUTS), jnp.float32),
        "gaps": jax.ShapeDtypeStruct(("N",), jnp.float32),
        "starts": jax.ShapeDtypeStruct(("N",), jnp.bool_),
    }
    graph = jax2onnx.to_onnx(
        step,
        list(inputs.values()),
        input_names=list(inputs),
        output_names=["outputs", "next_state"],
    )
    return graph.SerializeToString()
