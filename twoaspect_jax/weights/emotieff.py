"""EmotiEffLib's enet_b0_8_va_mtl (Savchenko), from the ONNX file that its maker publishes."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import cv2
import jax
import numpy as np

from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.labels import LabelSet
from twoaspect_jax.model.assembly import Weights, assemble
from twoaspect_jax.model.backbones.efficientnet import STAGES, TENSORFLOW_EPSILON
from twoaspect_jax.model.smoothing import INITIAL_MU, span_of
from twoaspect_jax.model.spec import IMAGENET_MEAN, IMAGENET_STD, ModelSpec
from twoaspect_jax.onnx_runtime import open_session
from twoaspect_jax.weights.saved import SavedModel, misfits, weight_shapes

EXPRESSIONS = "Anger", "Contempt", "Disgust", "Fear", "Happiness", "Neutral", "Sadness", "Surprise"
SPEC = ModelSpec(
    "tf_efficientnet_b0",
    mean=IMAGENET_MEAN,
    std=IMAGENET_STD,
    interaction="none",
    time_aware=True,
    initial_state=False,
    label_set=LabelSet(EXPRESSIONS, valence_arousal=True),
)
TOLERANCE = 1e-3  # of the largest output, or of 1


def convert_onnx(file: Path) -> SavedModel:
    """Refuses unless the copy gives what the graph itself gives."""
    import onnx

    content = file.read_bytes()
    try:
        weights = _read_weights(onnx.load_model_from_string(content).graph)
        if unfit := misfits(weights, weight_shapes(SPEC)):
            raise ValueError(f"{unfit[0]} has another shape")
        images = _trial_images()
        theirs = _run_graph(content, images)
    except Exception as error:  # Protobuf's and ONNX Runtime's have no common kind
        raise UserError(
            f"{file} is not EmotiEffLib's enet_b0_8_va_mtl.onnx, or is damaged: {one_line(error)}"
        ) from None
    ours = jax.jit(lambda weights, x: assemble(SPEC, weights)(x)["logits"])(weights, images)
    gap = np.abs(np.roll(ours, -2, axis=1) - theirs).max()  # its valence and arousal come last
    if not gap <= TOLERANCE * max(np.abs(theirs).max(), 1):
        raise UserError(
            f"{file} has enet_b0_8_va_mtl's layers, but their copy differs from it by {gap:.2g}, "
            "so it was not imported."
        )
    model = SavedModel.untuned(SPEC, weights, SPEC.label_set.label_names)
    return dataclasses.replace(model, crop="box")


def _convolutions() -> list[str]:
    """Our layers' paths, in the order in which they run. The export has lost their names."""
    paths = ["stem"]
    for stage, (blocks, *_, expansion) in enumerate(STAGES):
        layers = ["widen"] * (expansion > 1) + ["depthwise", "se/reduce", "se/expand", "narrow"]
        paths += [f"stages/{stage}/{block}/{layer}" for block in range(blocks) for layer in layers]
    return [f"backbone/{path}" for path in [*paths, "last"]]


def _read_weights(graph: Any) -> Weights:
    from onnx import numpy_helper

    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in arrays:  # equal arrays are kept once
            arrays[node.output[0]] = arrays[node.input[0]]
    nodes, paths = [node for node in graph.node if node.op_type == "Conv"], _convolutions()
    if len(nodes) != len(paths):
        raise ValueError(f"it has {len(nodes)} convolutions, not {len(paths)}")
    norms = {node.input[0]: node for node in graph.node if node.op_type == "BatchNormalization"}

    weights: Weights = {}
    for path, node in zip(paths, nodes, strict=True):
        kernel, *bias = (arrays[name] for name in node.input[1:])
        kernel = kernel.transpose(2, 3, 1, 0)
        if "/se/" in path:
            weights |= {f"{path}/kernel": kernel[0, 0], f"{path}/bias": bias[0]}
            continue
        if node.output[0] in norms:
            norm = [arrays[name] for name in norms[node.output[0]].input[1:]]
        else:  # it is folded into the kernel. weights/unfolding.py knows that by a variance of 0.
            zero = np.zeros_like(bias[0])
            norm = [zero + math.sqrt(TENSORFLOW_EPSILON), bias[0], zero, zero]
        names = [f"{path}/bn/{name}" for name in ("scale", "bias", "mean", "var")]
        weights |= {f"{path}/conv/kernel": kernel} | dict(zip(names, norm, strict=True))

    kernel, bias = (arrays[name] for name in graph.node[-1].input[1:])
    for task, outputs in {"expression": slice(-2), "va": slice(-2, None)}.items():
        weights[f"classifiers/{task}/kernel"] = kernel[outputs].T
        weights[f"classifiers/{task}/bias"] = bias[outputs]
        weights[f"forward_memory/log_span/{task}"] = np.log([span_of(INITIAL_MU)], dtype=np.float32)
    return weights


def _trial_images() -> np.ndarray:
    """Smooth, since on pure noise a trained network's activations grow out of bounds."""
    blots = np.random.default_rng(0).standard_normal((2, 12, 12, 3), np.float32)
    return np.stack([cv2.resize(blot, (SPEC.image_size, SPEC.image_size)) for blot in blots])


def _run_graph(content: bytes, images: np.ndarray) -> np.ndarray:
    session = open_session(content)
    name = session.get_inputs()[0].name
    batches = (image.transpose(2, 0, 1)[None] for image in images)
    return np.concatenate([session.run(None, {name: batch})[0] for batch in batches])
