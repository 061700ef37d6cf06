"""Backbones that a user's own file registers."""

import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from support import (
    EXAMPLES,
    HEADLESS,
    example_flags,
    optional,
    random_faces,
    tiny_config,
    tiny_flags,
    tiny_model,
)
from test_train_step import BATCH, assert_same_gradients, set_up, take

import twoaspect_jax
from twoaspect_jax import UserError
from twoaspect_jax.inference.onnx_graph import onnx_graph
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.model.backbones import registry
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.user_code import run_file
from twoaspect_jax.weights.checkpoints import latest_checkpoint
from twoaspect_jax.weights.loading import load_weights

OWN_BACKBONE = """
import jax.numpy as jnp
from flax import nnx
import twoaspect_jax

class Mixer(nnx.Module):
    def __init__(self, *, rngs):
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.mix = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x, residual):
        x = self.mix(self.dropout(self.norm(x)))
        return x + x if residual else x

class Own(nnx.Module):
    def __init__(self, *, rngs):
        self.stem = nnx.Conv(3, 8, (8, 8), 8, use_bias=False, rngs=rngs)
        self.blocks = nnx.Dict({"stage-1": Mixer(rngs=rngs)})
        self.ramp = jnp.arange(8.0)

    def __call__(self, x):
        return self.blocks["stage-1"](self.stem(x), residual=True) + self.ramp

entry = twoaspect_jax.Backbone(Own, 8, keys={"^block": "blocks.stage-1"}, image_size=24)
twoaspect_jax.register_backbone("own", entry)
"""
OWN = {"model__backbone": "own", "model__image_size": 0, **HEADLESS}


@pytest.fixture
def own_code(tmp_path):
    (tmp_path / "own.py").write_text(OWN_BACKBONE)
    return tmp_path / "own.py"


@pytest.mark.slow
def test_a_backbone_of_ones_own_trains_resumes_and_runs_only_when_named(
    own_code, data, tmp_path, cli, monkeypatch
):
    run, code = tmp_path / "run", f"--code={own_code}"
    train = ["train", code, *tiny_flags(data, **OWN, train__epochs=2), f"--workdir={run}"]
    assert cli(*train)[0] == 0
    unbroken = latest_checkpoint(run).model
    shutil.rmtree(run / "checkpoints" / "20")
    assert "resuming after step 10" in cli(*train)[2]
    jax.tree.map(
        np.testing.assert_array_equal, latest_checkpoint(run).model.weights, unbroken.weights
    )
    assert unbroken.spec.image_size == 24 and unbroken.weights["backbone/ramp"][7] == 7
    assert unbroken.weights["backbone/blocks/stage-1/norm/mean"].any()

    assert cli("export", run, "--out", tmp_path / "model")[0] == 0
    assert "--code FILE.py" in (tmp_path / "model" / "README.md").read_text()
    for name in ("own.py", "__init__.py"):
        (tmp_path / "model" / name).write_text("raise SystemExit('a model ran its own code')")
    monkeypatch.chdir(tmp_path / "model")
    registry._added.clear()  # as in a new process
    for model in (run, tmp_path / "model"):
        status, _, errors = cli("evaluate", model, "--data", data)
        assert status == 1 and "'own' is not one of" in errors and "--code FILE.py" in errors
    found = json.loads(cli("evaluate", ".", "--data", data, "--json", code)[1])
    assert found["score"] == pytest.approx(json.loads((run / "summary.json").read_text())["score"])
    registry._added.clear()
    model = twoaspect_jax.load(".", aligned=True, code=own_code)
    assert model.predict_image(random_faces(1)[0]) == model.predict_image(random_faces(1)[0])


@pytest.mark.slow
def test_stock_layers_take_the_precision_and_can_be_rematerialised(own_code):
    run_file(own_code)
    plain, recomputed = (
        set_up(tiny_config("", **OWN, train__rematerialize=r)) for r in (False, True)
    )
    assert_same_gradients(take(*plain)[0], take(*recomputed)[0])

    def program(step, state):
        return str(jax.make_jaxpr(step)(state, BATCH, jax.random.PRNGKey(0)))

    assert re.search("remat|checkpoint", program(*recomputed))
    assert not re.search("remat|checkpoint", program(*plain))
    half = program(*set_up(tiny_config("", **OWN, train__precision="bfloat16")))
    assert "bf16[144,8] = dot_general" in half


class Assorted(nnx.Module):
    def __init__(self, *, rngs):
        self.stem = nnx.Conv(3, 8, (3, 3), 2, rngs=rngs)
        self.depthwise = nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs)
        self.group_norm = nnx.GroupNorm(8, 2, rngs=rngs)
        self.norm = nnx.RMSNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, decode=False, rngs=rngs)

    def __call__(self, x):
        x = nnx.silu(self.group_norm(self.depthwise(nnx.gelu(self.stem(x)))))
        x = nnx.max_pool(nnx.avg_pool(x, (2, 2), (2, 2)), (3, 3), (2, 2), "SAME")
        tokens = self.norm(x.reshape(x.shape[0], -1, 8))
        return x + self.attention(tokens).reshape(x.shape)


@pytest.mark.slow
def test_assorted_stock_layers_export_to_onnx():
    optional("jax2onnx")
    twoaspect_jax.register_backbone("assorted", twoaspect_jax.Backbone(Assorted, 8))
    saved, faces = (
        tiny_model(backbone="assorted", interaction="none", smoothing="none"),
        random_faces(3),
    )
    saved = dataclasses.replace(saved, mirror=True)
    inputs = {"faces": faces, "state": np.zeros((3, 22), "f"), "gaps": np.ones(3, "f")}
    session = optional("onnxruntime").InferenceSession(onnx_graph(saved))
    wanted = [tensor.name for tensor in session.get_inputs()]
    assert wanted == ["faces", "state", "gaps", "starts"]
    found, _ = session.run(None, inputs | {"starts": np.ones(3, bool)})
    predictor = Predictor([saved])
    np.testing.assert_allclose(found, predictor.outputs(predictor.logits(faces)), atol=1e-3)


def test_a_name_that_is_registered_again_gets_the_new_code():
    def logits(gain):
        entry = twoaspect_jax.Backbone(lambda rngs: nnx.Sequential(lambda x: gain * x), 3)
        twoaspect_jax.register_backbone("again", entry)
        return Predictor([tiny_model(backbone="again", interaction="none")]).logits(random_faces(1))

    assert np.abs(logits(1) - logits(2)).max() > 0.01
    with pytest.raises(UserError, match="built in"):
        twoaspect_jax.register_backbone("inception", None)


def test_a_wrong_number_of_channels_is_named():
    twoaspect_jax.register_backbone(
        "wrong", twoaspect_jax.Backbone(lambda rngs: nnx.Sequential(), 5)
    )
    with pytest.raises(UserError, match=r"\[4, 32, 32, 3\]; it must be .*5\]"):
        Predictor([tiny_model(backbone="wrong")], 4).logits(random_faces(1))


@pytest.mark.slow
def test_the_converter_takes_only_what_fits_whole(own_code, tmp_path, cli):
    def convert(tensors, *flags):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        safetensors.numpy.save_file(tensors, tmp_path / "file.safetensors")
        return cli("convert", tmp_path / "file.safetensors", "--out", tmp_path / "out", *flags)

    rng, code = np.random.default_rng(0), f"--code={own_code}"
    shapes = {"stem.weight": (8, 3, 8, 8), "block.mix.weight": (8, 8), "block.mix.bias": (8,)}
    shapes |= {f"block.norm.{n}": (8,) for n in ("weight", "bias", "running_mean", "running_var")}
    tensors = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
    assert convert(tensors, code, "--mean", 0.1, 0.2, 0.3, "--std", 1, 1, 2)[0] == 0
    start = initial_model(
        tiny_config("", model__weights=str(tmp_path / "out"), model__image_size=0)
    )
    spec = start.spec
    assert (spec.backbone, spec.image_size) == ("own", 24)
    assert (spec.mean, spec.std) == ((0.1, 0.2, 0.3), (1, 1, 2))
    kernel = start.weights["backbone/blocks/stage-1/mix/kernel"]
    np.testing.assert_array_equal(kernel, tensors["block.mix.weight"].T)

    misshapen = tensors | {"block.mix.bias": np.ones(9)}
    assert "does not fit own:\nblock.mix.bias has shape [9], not [8]" in convert(misshapen, code)[2]
    assert "divide both by 255" in convert(tensors, code, "--mean", 123, 116, 103)[2]
    alexnet = {"features.0.weight": np.ones((64, 3, 11, 11)), "features.0.bias": np.ones(64)}
    assert "fits none of" in convert(alexnet)[2]

    twoaspect_jax.register_backbone("twin", registry.find_backbone("own"))
    assert "fits own and twin alike" in convert(tensors)[2]
    assert convert(tensors, "--backbone=twin")[0] == 0
    assert load_weights(tmp_path / "out").spec.backbone == "twin"


def test_default_weights_are_held_to_their_own_backbone(tmp_path):
    def patches(rngs):
        return nnx.Sequential(nnx.Conv(3, 4, (8, 8), 8, use_bias=False, rngs=rngs))

    file = tmp_path / "file.safetensors"
    safetensors.numpy.save_file({"stem.weight": np.ones((4, 3, 8, 8), np.float32)}, file)
    for name, keys in {"right": {"stem": "layers.0"}, "wrong": {}}.items():
        twoaspect_jax.register_backbone(name, twoaspect_jax.Backbone(patches, 4, str(file), keys))
    with pytest.raises(UserError, match=r"fit wrong:\nlayers.0.weight is missing\nstem.weight is"):
        initial_model(tiny_config("", model__backbone="wrong"))


@pytest.mark.slow
def test_the_resnet18_example(data, tmp_path, cli):
    run, code = tmp_path / "run", f"--code={EXAMPLES / 'resnet18.py'}"
    flags = example_flags(
        "resnet18.py", data, **HEADLESS, model__backbone="resnet18", train__steps_per_epoch=2
    )
    assert cli("train", *flags, f"--workdir={run}", "--config.train.epochs=1")[0] == 0
    registry._added.clear()
    optional("jax2onnx")
    assert cli("export", run, "--out", tmp_path / "model", "--onnx", code)[0] == 0
    session = optional("onnxruntime").InferenceSession(tmp_path / "model" / "model.onnx")
    inputs = {"faces": random_faces(1), "state": np.zeros((1, 22), np.float32)}
    (found,), _ = session.run(None, inputs | {"gaps": np.ones(1, "f"), "starts": np.ones(1, bool)})
    frame = twoaspect_jax.load(run, aligned=True).stream().push(random_faces(1)[0])
    np.testing.assert_allclose(found, frame.faces[0].outputs(CHALLENGE), atol=1e-3)
