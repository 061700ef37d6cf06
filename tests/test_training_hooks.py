"""A config's own optimiser, schedule, loss, augmentation and settings."""

import shutil

import jax
import numpy as np
import optax
import pytest
from support import (
    EXAMPLES,
    HEADLESS,
    example_flags,
    tiny_config,
    tiny_flags,
)
from test_train_step import BATCH, set_up, take

from twoaspect_jax import UserError
from twoaspect_jax.config import load_config
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.training.loop import train_and_evaluate
from twoaspect_jax.training.losses import make_targets, paper_loss
from twoaspect_jax.weights.checkpoints import latest_checkpoint
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.workdir import read_metrics, read_run_record


@pytest.mark.slow
def test_lion_and_its_own_setting_are_recorded_resumed_and_reported(data, tmp_path, cli):
    run = tmp_path / "run"
    flags = [*example_flags("lion.py", data, **HEADLESS, train__epochs=2), f"--workdir={run}"]
    assert "--config.lion.betas" in cli("train", *flags, "--help")[1]
    assert cli("train", *flags, "--config.lion.betas=0.8,0.95")[0] == 0
    recorded, unbroken = read_run_record(run)["config"], latest_checkpoint(run)
    assert (recorded["train.optimizer"], recorded["lion.betas"]) == ("lion", [0.8, 0.95])
    assert "opt_state/0/mu/classifiers/va/bias" in unbroken.training

    shutil.rmtree(run / "checkpoints" / "20")
    assert "lion.betas: [0.8, 0.95] there, [0.9, 0.99] now" in cli("train", *flags)[2]
    errors = cli("train", "--config=mtl", *flags[1:], "--config.train.learning_rate=2e-4")[2]
    assert "train.optimizer: 'lion' there, None now" in errors and "there, absent now" in errors
    assert cli("train", *flags, "--config.lion.betas=0.8,0.95")[0] == 0
    jax.tree.map(np.testing.assert_array_equal, latest_checkpoint(run).training, unbroken.training)

    assert cli("report", run, "--out", tmp_path / "report.html")[0] == 0
    assert "lion.betas=[0.8, 0.95]" in (tmp_path / "report.html").read_text()


def test_an_optimisers_random_key_can_be_saved():
    config = tiny_config("")
    config.train.optimizer = lambda _, schedule: optax.noisy_sgd(schedule, key=jax.random.key(0))
    arrays = set_up(config)[1].training_arrays()
    assert np.asarray(arrays["opt_state/0/rng_key"]).dtype == np.uint32


def test_the_focal_loss_examples_values():
    config = load_config(EXAMPLES / "focal_loss.py")
    logits = np.zeros((16, 22), np.float32)  # each expression gets an eighth
    stages = {"smoothed": CHALLENGE.split_outputs(logits), "attention": np.full(3, 0.5)}
    targets = make_targets(BATCH.labels, CHALLENGE, {})
    terms = jax.jit(lambda: config.loss.function(config, stages, targets))()
    assert terms["expression"] == pytest.approx((7 / 8) ** 2 * np.log(8), rel=1e-5)
    assert terms["sparsity"] == pytest.approx(0.005)


@pytest.mark.slow
def test_a_loss_a_schedule_and_an_augmentation_of_ones_own_in_a_run(data, tmp_path):
    settings = {key[9:].partition("=")[0] for key in tiny_flags(data)[1:]}
    tiny = tiny_config(data, train__epochs=1)
    config = load_config(EXAMPLES / "focal_loss.py", {name: tiny[name] for name in settings})
    focal, sizes = config.loss.function, []

    def without_aus(*arguments):
        return {name: term for name, term in focal(*arguments).items() if name != "au"}

    def black(config, key, batch):
        sizes.append((config.model.image_size, batch.faces.dtype))
        return 0 * batch.faces[:, :50, :60]

    config.loss.function, config.loss.va, config.train.augmentation = without_aus, 0.5, black
    config.train.schedule = lambda config, steps: lambda step: (step + 1) / steps * 1e-3
    train_and_evaluate(config, tmp_path)
    first = read_metrics(tmp_path)[0]
    total = 0.5 * first["loss_va"] + first["loss_expression"] + first["loss_sparsity"]
    assert first["loss"] == pytest.approx(total) and first["learning_rate"] == pytest.approx(5e-4)
    model = load_model(tmp_path)
    assert model.trained == ("valence", "arousal", "expression") and sizes == [(32, np.float32)]
    assert model.weights["backbone/layers/0/bn/var"].max() < 0.9  # it saw flat images


def test_a_loss_must_give_named_scalars():
    config = tiny_config("")
    config.loss.function = lambda *arguments: sum(paper_loss(*arguments).values())
    with pytest.raises(UserError, match="dictionary of scalars"):
        take(*set_up(config))


def test_the_erasing_example_keeps_its_square_through_a_clip():
    config = load_config(EXAMPLES / "random_erasing.py", {"model.image_size": 40})
    black = BATCH._replace(faces=np.zeros((16, 112, 112, 3), np.float32))
    images = jax.jit(lambda: config.train.augmentation(config, jax.random.key(0), black))()
    assert images.shape == (16, 40, 40, 3) and 0.02 < (images == 0.5).mean() < 0.1
    assert (images[0] == images[5]).all() and (images[5] != images[6]).any()
