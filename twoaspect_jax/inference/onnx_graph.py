"""The model as an ONNX graph: faces and the smoothing state in, outputs and the state out."""

import json

import jax
import jax.numpy as jnp
from jax import Array

from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.hardware import PORTABLE
from twoaspect_jax.inference.onnx_primitives import as_primitives
from twoaspect_jax.inference.predictor import ensemble_weights, to_outputs
from twoaspect_jax.inference.programs import face_maps, map_stages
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
    model = assemble(saved.spec, jax.device_put(saved.weights), device=PORTABLE)
    fold_batch_norm(model)
    label_set = saved.spec.label_set

    def step(faces: Array, state: Array, gaps: Array, starts: Array) -> tuple[Array, Array]:
        logits = map_stages(model, face_maps(model, faces, saved.mirror))["logits"]
        state = advance(state, *model.recurrence(logits, gaps, starts, opens=starts))
        return to_outputs(state, label_set) * ensemble_weights([saved]), state

    (people,) = jax.export.symbolic_shape("N")
    inputs = {
        "faces": jax.ShapeDtypeStruct((people, saved.crop_side, saved.crop_side, 3), jnp.uint8),
        "state": jax.ShapeDtypeStruct((people, len(label_set.output_names)), jnp.float32),
        "gaps": jax.ShapeDtypeStruct((people,), jnp.float32),
        "starts": jax.ShapeDtypeStruct((people,), jnp.bool_),
    }
    names = {"input_names": list(inputs), "output_names": ["outputs", "next_state"]}
    try:
        primitives = as_primitives(step, list(inputs.values()))
        graph = jax2onnx.to_onnx(primitives, list(inputs.values()), **names)
    except Exception as error:  # each converter has its own, and so has tracing with N open
        raise UserError(
            f"jax2onnx cannot convert a model on the backbone {saved.spec.backbone}: "
            f"{one_line(error)}\nWrite that step in another way, or export without --onnx."
        ) from error
    graph.metadata_props.add(key="outputs", value=json.dumps(label_set.output_names))
    return graph.SerializeToString()
