"""Helpers that several test files share."""

import importlib
import importlib.util
import math
import os
import re
import sys
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from reference import recipe

from twoaspect_jax.config import load_config
from twoaspect_jax.data.annotations import HEADER, Rows, format_row, read_rows
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.model.assembly import assemble
from twoaspect_jax.model.backbones import find_backbone
from twoaspect_jax.model.preprocessing import preprocess
from twoaspect_jax.model.spec import IMAGENET_MEAN, IMAGENET_STD, ModelSpec
from twoaspect_jax.weights import hub
from twoaspect_jax.weights.published_layouts import INCEPTION_LAYERS
from twoaspect_jax.weights.saved import SavedModel, weight_shapes
from twoaspect_jax.weights.state_dict import read_state_dict

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "docs" / "examples"
EXPECTED = np.load(TESTS / "reference" / "expected.npz")
TINY = {
    "backbone": "tiny",
    "image_size": 32,
    "regions": 12,
    "region_width": 4,
    "feedforward": 8,
    "heads": 2,
}
TINY_RUN = {
    **{f"model.{name}": value for name, value in TINY.items()},
    "data.keep_partial_labels": True,
    "data.clip_length": 4,
    "train.batch_size": 16,
    "train.epochs": 3,
    "train.steps_per_epoch": 10,
    "train.log_every": 5,
    "train.precision": "float32",
    "train.save_pause_seconds": 0.0,
    "eval.batch_size": 32,
}
# Compiles in a third of the time, for tests that do not concern the head.
HEADLESS = {"model__interaction": "none"}
GOOD_ROW = "v/1.jpg,0.5,-0.25,7,1,0,0,0,0,0,0,0,0,0,0,1"


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def optional(module):
    if not importlib.util.find_spec(module):
        skip_outside_ci(f"{module} is not installed")
    return importlib.import_module(module)


def tiny_config(data, **changes):
    """Keywords stand for settings, with __ for the dot."""
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return load_config("mtl", TINY_RUN | {"data.root": str(data)} | changes)


def tiny_flags(data, **changes):
    settings = (
        TINY_RUN | {"data.root": data} | {k.replace("__", "."): v for k, v in changes.items()}
    )
    return ["--config=mtl", *(f"--config.{key}={value}" for key, value in settings.items())]


def tiny_command(data, workdir, **changes):
    main = [sys.executable, "-m", "twoaspect_jax.main"]
    return [*main, *tiny_flags(data, **changes), f"--workdir={workdir}"]


def seeded_weights(shapes, seed=0):
    """By name, without compiling; large enough for outputs to depend clearly on the face."""
    constants = {r"/mean$": 0, r"/(var|variance|scale\d?)$": 1, "/mu/": 5, "/log_span/": 1.5}
    weights = {}
    for name, shape in shapes.items():
        if name.endswith("queries"):
            fan_in = 1 / 3
        elif name.endswith("taps"):
            fan_in = 9 * shape[0]
        elif re.search("(query|key|value)/kernel", name):
            fan_in = shape[0]
        elif re.search("^encoders|^fusion/(project|kernel)|au.kernel", name):
            fan_in = shape[-1]
        else:
            fan_in = math.prod(shape[:-1])
        bound = 0.2 if re.search("bias", name) else 2.5 / math.sqrt(fan_in)
        draws = np.random.default_rng([seed, *name.encode()]).random(shape, np.float32)
        weights[name] = (2 * draws - 1) * np.float32(bound)
        for pattern, value in constants.items():
            if re.search(pattern, name):
                weights[name] = np.full(shape, value, np.float32)
    return weights


def tiny_model(seed=0, **changes):
    spec = ModelSpec(**TINY | changes)
    weights = seeded_weights(weight_shapes(spec), seed)
    return SavedModel.untuned(spec, weights, spec.label_set.label_names)


def random_faces(count, seed=0):
    """Blocks of colour: noise would all look alike once shrunk."""
    blocks = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), np.uint8)
    return blocks.repeat(28, axis=1).repeat(28, axis=2)


def random_labels(count, seed=0, missing=0.0):
    rng = np.random.default_rng(seed)
    va, expression = rng.uniform(-1, 1, (count, 2)).round(3), rng.integers(0, 8, count)
    labels = np.column_stack([va, expression, rng.random((count, 12)) < 0.3])
    for columns in (slice(0, 2), 2, slice(3, 15)):
        labels[rng.random(count) < missing, columns] = np.nan
    return labels


def make_rows(videos, frames, labels=None):
    images = np.array([f"{v}/{f:05d}.jpg" for v, f in zip(videos, frames, strict=True)], object)
    labels = random_labels(len(images)) if labels is None else labels
    lines = np.arange(len(images)) + 2
    columns = lines, images, np.array(videos, object), np.array(frames), labels
    return Rows(Path("rows.txt"), *columns, CHALLENGE)


def write_lines(path, *lines):
    path.write_text("\n".join([HEADER, *lines]) + "\n", encoding="utf-8")
    return path


def relabel(data, keep, split="*"):
    """Marks every other label in a data folder as missing."""
    for path in data.glob(f"{split}_set_annotations.txt"):
        rows = read_rows(path)
        labels = np.where(np.isin(CHALLENGE.label_names, keep), rows.labels, np.nan)
        write_lines(path, *map(",".join, map(format_row, rows.images, labels)))
    return data


@cache
def pretrained_file(backbone):
    files = "config.json", "model.safetensors"
    return hub.download_folder(find_backbone(backbone).weights, files, "skip this test") / files[1]


def whole_state_dict(head, prefix="feature_extractor"):
    """The default Inception, named as a whole model names it, with a head's tensors."""
    tensors = dict(head)
    for key, tensor in read_state_dict(pretrained_file("inception")).items():
        layer, _, rest = key.partition(".")
        if layer in INCEPTION_LAYERS:
            tensors[f"{prefix}.{INCEPTION_LAYERS.index(layer)}.{rest}"] = tensor
    return tensors


def expected_logits(prefix):
    return np.hstack([EXPECTED[f"{prefix}/{task}"] for task in ("VA", "EXPR", "AU")])


def example_flags(name, data, **changes):
    return [f"--config={EXAMPLES / name}", *tiny_flags(data, **changes)[1:]]


def images(size, frames=2):
    spec = ModelSpec(image_size=size, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return np.array(preprocess(recipe.frames()[:frames] / 255, spec))


def backbone_of(saved):
    shapes = weight_shapes(saved.spec).items()
    blank = {name: np.zeros(shape, np.float32) for name, shape in shapes}
    return assemble(saved.spec, blank | saved.weights).backbone


def run_backbone(saved, x):
    return jax.jit(lambda backbone, x: backbone(x))(backbone_of(saved), x)
