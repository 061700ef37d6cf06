"""What every release wrote still opens, whole."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy
from reference import recipe
from support import TESTS, seeded_weights

from twoaspect_jax.commands.setting_flags import parse_with_config
from twoaspect_jax.commands.train import make_parser
from twoaspect_jax.config import flatten, unflatten
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.settings import DEFAULTS
from twoaspect_jax.training.loop import Run, train_and_evaluate
from twoaspect_jax.versions import FORMAT_VERSION
from twoaspect_jax.weights.checkpoint_files import read_items
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.workdir import read_run_record

FORMATS, VERSIONS = TESTS / "formats", [str(n + 1) for n in range(FORMAT_VERSION)]


def config_of(workdir):
    config = unflatten(read_run_record(workdir)["config"])
    config.data.root, config.train.epochs = str(FORMATS / "1" / "data"), 2
    return config


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("kind", "record"), [("model", "config.json"), ("workdir", "run.json")])
def test_every_format_opens_and_a_newer_one_is_refused(tmp_path, version, kind, record):
    predictor = Predictor([load_model(FORMATS / version / kind)], precision="float32")
    found = predictor.smooth(predictor.logits(recipe.frames()), np.arange(6), np.arange(6) == 0)
    np.testing.assert_allclose(found[:, 0], np.loadtxt(FORMATS / version / "logits.txt"), atol=1e-4)

    file = shutil.copytree(FORMATS / version / kind, tmp_path / kind) / record
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"version 99.*upgrade"):
        load_model(file.parent)


def test_format_1_gets_its_precision_from_the_runs_record(tmp_path):
    record = shutil.copytree(FORMATS / "1" / "workdir", tmp_path / "run") / "run.json"
    run = json.loads(record.read_text())
    run["config"]["train.precision"] = "bfloat16"
    record.write_text(json.dumps(run))
    assert load_model(record.parent).precision == "bfloat16"
    assert load_model(FORMATS / "1" / "model").precision == "auto"


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.slow
def test_every_formats_workdir_trains_on(tmp_path, version):
    folder = shutil.copytree(FORMATS / version, tmp_path / version)
    config = config_of(folder / "workdir")
    assert train_and_evaluate(config, folder / "workdir")["last"]["epoch"] == 2
    assert [
        launch["step"]
        for launch in json.loads((folder / "workdir/run.json").read_text())["launches"]
    ] == [0, 3]


def test_format_1_resumes_with_its_optimisers_moments(tmp_path):
    workdir = shutil.copytree(FORMATS / "1" / "workdir", tmp_path / "run")
    written = read_items(workdir / "checkpoints" / "3", ["training"])["training"]
    state = Run(config_of(workdir), workdir).state
    adam = state.opt_state["adam"]
    assert adam.count == state.opt_state["learning_rate"].count == written["adam/count"] == 3
    renamed = {
        "backbone/units/1/kernel": "backbone/layers/1/conv/kernel",
        "attention/gather/norm/scale": "attention/gather/bn/scale",
        "encoders/mix": "encoders/mix/kernel",
        "classifiers/au_bias": "classifiers/au/bias",
        "fusion/tasks/au/attention/out/kernel": "fusion/tasks/au/attention/out/kernel",
    }
    for kind, found in {"adam/mu": adam.mu, "adam/nu": adam.nu, "params": state.params}.items():
        for old, new in renamed.items():
            assert written[f"{kind}/{old}"].any()
            np.testing.assert_array_equal(found[new].ravel(), written[f"{kind}/{old}"].ravel())


def test_format_1_resumes_with_a_config_that_leaves_the_size_open(tmp_path):
    workdir = shutil.copytree(FORMATS / "1" / "workdir", tmp_path / "run")
    config = config_of(workdir)
    config.model.image_size, config.train.epochs = 0, 1
    assert train_and_evaluate(config, workdir)["epoch"] == 1
    assert read_run_record(workdir)["config"]["model.image_size"] == 32


@pytest.mark.parametrize("backbone", ["inception", "dinov2_small", "vgg16"])
@pytest.mark.slow
def test_each_of_format_1s_backbones_gives_the_logits_that_it_gave(tmp_path, backbone):
    """layouts.json has the arrays' names and shapes, and what 0.1.0 made of seeded ones."""
    kept = json.loads((FORMATS / "1" / "layouts.json").read_text())[backbone]
    (tmp_path / "config.json").write_text(json.dumps(kept["config"]))
    safetensors.numpy.save_file(seeded_weights(kept["shapes"]), tmp_path / "model.safetensors")
    predictor = Predictor([load_model(tmp_path)], batch_size=2, precision="float32")
    found = predictor.logits(recipe.frames()[:2])[:, 0]
    np.testing.assert_allclose(found, kept["logits"], rtol=1e-4, atol=1e-4)


def test_the_changelog_has_the_flags_that_resume_format_1s_best():
    changelog = (TESTS.parent / "CHANGELOG.md").read_text(encoding="utf-8")
    flags = re.search(r"--config.data.keep_partial_labels.*?--workdir", changelog, re.DOTALL)[0]
    argv = ["--config=mtl", *re.findall(r"--config\S+", flags)]
    recorded = json.loads((FORMATS / "1" / "best.json").read_text())
    found = flatten(parse_with_config(make_parser(), argv)[1])
    assert found == DEFAULTS | recorded | {"model.image_size": 0, "train.store_features": False}
