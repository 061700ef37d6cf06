"""What each precision means in the programs, where it is kept, and float16's loss scale."""

import json
import re
from functools import cache, partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from gpu.programs import lower_inference
from support import HEADLESS, random_faces, tiny_config
from test_train_step import BATCH, set_up, take

import twoaspect_jax
from twoaspect_jax.config import load_config
from twoaspect_jax.devices import choose_precision, shardings
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference import programs
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.model.assembly import abstract_model, weights_of
from twoaspect_jax.training import loss_scale
from twoaspect_jax.training.loop import train_and_evaluate
from twoaspect_jax.training.start import choose_spec, initial_model
from twoaspect_jax.training.state import TrainState
from twoaspect_jax.training.step import TrainStep
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.workdir import read_metrics


def products(program):
    """(operation, the operands' type, whether it is at full precision) for each kind of product."""
    found = re.findall(
        r"stablehlo\.(dot_general|convolution)(.*) : \(tensor<\S*?(b?f\d+)>", program
    )
    return {(operation, dtype, "HIGHEST" in options) for operation, options, dtype in found}


@pytest.mark.parametrize(
    ("name", "precision", "platform", "settings"),
    [
        ("mtl", "bfloat16", "tpu", {}),
        ("mtl", "float32", "cuda", {}),
        ("smm", "float16", "cuda", {"model.backbone": "tiny"}),
        ("best", "bfloat16", "tpu", {"model.backbone_blocks": 1}),
        ("small", "float16", "cuda", {}),
        ("vgg16_baseline", "bfloat16", "cuda", {"model.backbone": "tiny"}),
    ],
)
@pytest.mark.slow
def test_float32_products_are_never_rounded_and_half_ones_stay_fast(
    name, precision, platform, settings
):
    config = load_config(name, {"model.weights": "none", "train.precision": precision, **settings})
    spec, devices = choose_spec(config, CHALLENGE, None), jax.devices()[:1]
    step = TrainStep(spec, config, {}, 5, devices)
    create = partial(TrainState.create, spec, config=config, optimizer=step.optimizer)
    state = jax.eval_shape(create, weights_of(abstract_model(spec)))
    exported = jax.export.export(step.jitted, platforms=[platform])
    training = exported(state, BATCH, jax.random.PRNGKey(0)).mlir_module()
    inference = lower_inference(spec, config, devices).as_text()

    backbone = precision.replace("loat", "")
    for found in map(products, (training, inference)):
        assert ("dot_general", "f32", True) in found
        assert backbone in {dtype for _, dtype, _ in found}
        convolutions = {dtype for operation, dtype, _ in found if operation == "convolution"}
        assert convolutions == (set() if name == "best" else {backbone})  # a ViT has none
        assert all(full == (dtype == "f32") for _, dtype, full in found)


@pytest.mark.parametrize(
    ("platform", "capability", "wanted"),
    [
        ("cpu", "", "float32"),
        ("gpu", "6.0", "float32"),
        ("gpu", "7.5", "float16"),
        ("gpu", "9.0", "bfloat16"),
        ("gpu", "12.0", "bfloat16"),
        ("tpu", "", "bfloat16"),
    ],
)
def test_precision_suits_the_device(platform, capability, wanted):
    assert (
        choose_precision("auto", SimpleNamespace(platform=platform, compute_capability=capability))
        == wanted
    )


STEPS = 150


@cache
def quick_learner(precision, seed=0):
    """Every test of the step takes these settings, and so shares three programs."""
    settings = {"train__precision": precision, "train__learning_rate": 0.01}
    return set_up(tiny_config("", seed=seed, train__augment=False, **settings), total_steps=STEPS)


@pytest.mark.slow
def test_half_precision_trains_as_float32_does():
    """Over three seeds: in a single run, any change of rounding sends the loss another way."""

    def fall_in_loss(precision):
        (step, _), falls = quick_learner(precision), []
        for seed in range(3):
            state = jax.tree.map(np.array, quick_learner(precision, seed)[1])
            state, losses = jax.device_put(state, shardings(jax.devices()[:1])[0]), []
            for _ in range(STEPS):
                state, outcome = step(state, BATCH, jax.random.PRNGKey(0))
                losses.append(float(outcome.loss) if outcome.taken else np.nan)
            assert state.skipped < 10
            falls.append(np.nanmean(losses[:20]) - np.mean(losses[-20:]))
        return np.mean(falls)

    full, *halves = map(fall_in_loss, ("float32", "bfloat16", "float16"))
    assert full > 1 and halves == pytest.approx([full, full], rel=0.2)


@pytest.mark.slow
def test_half_precision_predicts_nearly_as_float32_does():
    model, faces = (
        initial_model(tiny_config("", model__backbone="inception", model__image_size=96)),
        random_faces(4),
    )
    full, half = (
        Predictor([model], precision=p).stages(faces, ["regions"])["regions"]
        for p in ("float32", "bfloat16")
    )
    error = np.abs(half - full).max() / np.abs(full).max()
    assert 0 < error < 0.012  # Winograd's tiles would double it


@pytest.mark.parametrize("scale", [64, 4096])
@pytest.mark.slow
def test_the_loss_scale_is_taken_out_of_the_gradient(scale):
    """Adam's step would hide a scale, so its first moments are compared."""
    step, state = quick_learner("float16")
    found = take(step, state.replace(loss_scale=np.float32(scale)))[0].opt_state["adam"].mu
    wanted = take(*quick_learner("float32"))[0].opt_state["adam"].mu
    found, wanted = (np.hstack([x.ravel() for x in jax.tree.leaves(mu)]) for mu in (found, wanted))
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)


@pytest.mark.slow
def test_the_loss_scale_halves_at_an_overflow_and_grows_back():
    step, state = quick_learner("float16")

    def after(steps_taken, scale):
        found = take(step, state.replace(step=np.int32(steps_taken), loss_scale=np.float32(scale)))[
            0
        ]
        return found.loss_scale / scale, found.skipped

    growth = loss_scale.GROWTH_INTERVAL - 1
    assert after(0, 64) == after(growth + 1, 64) == (1, 0)
    assert after(growth, 64) == after(2 * growth + 1, 64) == (2, 0)
    assert after(0, loss_scale.HIGHEST) == after(growth, loss_scale.HIGHEST) == (0.5, 1)


@pytest.fixture(scope="module")
def float16_run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("float16")
    config = tiny_config(data, **HEADLESS, train__precision="float16", train__epochs=1)
    train_and_evaluate(config, folder)
    return folder


@pytest.mark.slow
def test_only_float16_logs_a_loss_scale(float16_run, workdir):
    assert 1 < read_metrics(float16_run)[0]["loss_scale"] <= loss_scale.INITIAL
    assert "loss_scale" not in read_metrics(workdir)[0]


@pytest.mark.parametrize("command", ["evaluate", "submit", "predict", "report"])
@pytest.mark.slow
def test_commands_use_the_runs_precision_unless_told(
    float16_run, data, tmp_path, cli, monkeypatch, command
):
    used, batch_stages = set(), programs.batch_stages

    def watched(structure, leaves, *rest):
        used.add(jax.tree.unflatten(structure, leaves).backbone.layers[0].conv.dtype.name)
        return batch_stages(structure, leaves, *rest)

    monkeypatch.setattr(programs, "batch_stages", watched)
    images, out = data / "cropped_aligned", ["--out", tmp_path / "out"]
    arguments = {
        "evaluate": ["--data", data],
        "submit": ["--list", data / "validation_set_annotations.txt", "--images", images, *out],
        "predict": [images / "validation-0", "--aligned", *out],
        "report": out,
    }[command]
    for flags, wanted in (([], "float16"), (["--precision=float32"], "float32")):
        used.clear()
        assert cli(command, float16_run, *arguments, *flags)[0] == 0 and used == {wanted}


@pytest.mark.slow
def test_an_export_keeps_its_precision_also_in_an_ensemble(float16_run, workdir, tmp_path, cli):
    cli("export", float16_run, "--out", tmp_path)
    assert twoaspect_jax.load(tmp_path, workdir, aligned=True).predictor.dtypes == [
        "float16",
        "float32",
    ]
    assert twoaspect_jax.load(tmp_path, aligned=True, precision="bfloat16").predictor.dtypes == [
        "bfloat16"
    ]
    with pytest.raises(UserError, match="'half'; use one of auto, float32"):
        twoaspect_jax.load(tmp_path, aligned=True, precision="half")
    description = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(description | {"precision": "int8"}))
    with pytest.raises(UserError, match=r"damaged description.*int8"):
        load_model(tmp_path)
