import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from support import HEADLESS, TESTS, random_faces, random_labels, tiny_config

from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.training.augment import paper_augmentation
from twoaspect_jax.training.batches import Batch
from twoaspect_jax.training.losses import balanced_weights, make_targets, paper_loss
from twoaspect_jax.training.optimizer import paper_schedule
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.training.state import TrainState
from twoaspect_jax.training.step import TrainStep

BATCH = Batch(
    random_faces(16),
    random_labels(16, missing=0.2).astype(np.float32),
    np.ones(16, np.float32),
    np.arange(16) % 6 == 0,  # clips cross the devices' shares
    np.arange(16) % 12 == 0,
)


def set_up(config, devices=None, total_steps=5):
    model = initial_model(config)
    step = TrainStep(model.spec, config, {}, total_steps, devices or jax.devices()[:1])
    return step.jitted, TrainState.create(model.spec, model.weights, config, step.optimizer)


def take(step, state, batch=BATCH):
    after, outcome = step(jax.tree.map(np.array, state), batch, jax.random.PRNGKey(0))
    return jax.device_get(after), float(outcome.loss) if outcome.taken else np.nan


@jax.jit
def task_losses(logits, labels, weights):
    stages = {"smoothed": CHALLENGE.split_outputs(logits)}
    return paper_loss(None, stages, make_targets(labels, CHALLENGE, weights))


def class_weights(labels):
    return balanced_weights(labels, CHALLENGE, np.ones(len(labels)))


def assert_same_gradients(a, b):
    """After one step, Adam's first moment is a tenth of the gradient."""
    for name, moment in a.opt_state["adam"].mu.items():
        np.testing.assert_allclose(
            b.opt_state["adam"].mu[name], moment, rtol=1e-3, atol=1e-6, err_msg=name
        )
    for name, statistic in a.batch_stats.items():
        np.testing.assert_allclose(b.batch_stats[name], statistic, atol=1e-5, err_msg=name)


@pytest.fixture(scope="module")
def paper():
    return set_up(tiny_config(""))


@pytest.mark.slow
def test_every_parameter_moves():
    config = tiny_config(
        "", model__backbone="inception", model__weights="none", model__image_size=64
    )
    step, before = set_up(config)
    after, _ = take(step, before)
    assert {"forward_memory/mu/au", "initial_state/va"} <= before.params.keys()
    assert [
        n for n, w in before.model_weights.items() if np.array_equal(w, after.model_weights[n])
    ] == []
    assert all(np.abs(moment).max() > 1e-9 for moment in after.opt_state["adam"].mu.values())


@pytest.mark.slow
def test_the_settings_beyond_the_paper_in_one_step():
    settings = {"smoothing": "bts", "time_aware": True, "interaction": "smm"}
    config = tiny_config("", **{f"model__{name}": value for name, value in settings.items()})
    config.train.update(backbone_rate=0.1, clip_norm=0.01, average_decay=0.5, weight_decay=100.0)
    step, before = set_up(config)
    after, _ = take(step, before)
    rate = config.train.learning_rate

    assert np.sqrt(sum((m**2).sum() for m in after.opt_state["adam"].mu.values())) == pytest.approx(
        0.001, rel=1e-3
    )
    for name, old in before.params.items():
        new, share = after.params[name], 0.1 if name.startswith("backbone") else 1
        decays = name.endswith(("kernel", "taps"))
        adam_move = np.abs(new - old * (1 - rate * share * 100 * decays)).max()
        assert 0.1 * rate * share < adam_move < 1.01 * rate * share, name
        np.testing.assert_allclose(after.ema[name], 0.1 * old + 0.9 * new, atol=1e-6)


@pytest.mark.slow
def test_a_frozen_backbone_stays_as_it_is():
    step, before = set_up(tiny_config("", **HEADLESS, model__freeze_backbone=True))
    after = take(step, before)[0].model_weights
    for name, old in before.model_weights.items():
        assert np.array_equal(old, after[name]) == name.startswith("backbone/"), name


@pytest.mark.slow
def test_rematerialisation_changes_no_number():
    configs = (tiny_config("", **HEADLESS, train__rematerialize=on) for on in (False, True))
    assert_same_gradients(*(take(*set_up(config))[0] for config in configs))


def compare_one_device_with_all():
    assert jax.device_count() == 4
    (one, loss), (four, same) = (take(*set_up(tiny_config(""), jax.devices()[:n])) for n in (1, 4))
    assert loss == pytest.approx(same, abs=1e-5)
    assert_same_gradients(one, four)


@pytest.mark.slow
def test_a_step_on_four_devices_equals_a_step_on_one():
    program = "import test_train_step as t; t.compare_one_device_with_all()"
    four = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", program], cwd=TESTS, env=four, check=True)


@pytest.mark.slow
def test_a_step_that_is_not_finite_is_skipped_and_counted(paper):
    step, before = paper
    after, _ = take(step, before, BATCH._replace(labels=np.full((16, 15), 3e38, np.float32)))
    assert (after.step, after.skipped) == (1, 1)
    jax.tree.map(
        np.testing.assert_array_equal,
        (before.model_weights, before.opt_state),
        (after.model_weights, after.opt_state),
    )


def test_losses_count_only_labelled_frames():
    logits, labels = np.random.default_rng(0).normal(size=(40, 22)), random_labels(40, missing=0.4)
    weights = class_weights(labels)
    found = task_losses(logits, labels, weights)
    for task, column in {"va": 0, "expression": 2, "au": 3}.items():
        known = ~np.isnan(labels[:, column])
        alone = task_losses(logits[known], labels[known], weights)
        np.testing.assert_allclose(found[task], alone[task], rtol=1e-5)
    logits[:, :2] = np.nan_to_num(labels[:, :2])
    assert abs(task_losses(logits, labels, weights)["va"]) < 1e-6
    assert task_losses(-logits, labels, weights)["va"] > 3.5


@pytest.mark.parametrize("labels", [np.full((4, 15), np.nan), np.zeros((1, 15)), np.zeros((4, 15))])
def test_losses_stay_finite_with_no_one_or_constant_labels(labels):
    def total(logits):
        return sum(task_losses(logits, labels, class_weights(labels)).values())

    loss, gradient = jax.value_and_grad(total)(np.zeros((len(labels), 22)))
    assert np.isfinite(loss) and np.isfinite(gradient).all()


def test_the_papers_schedule_and_class_weights():
    schedule = paper_schedule(tiny_config(""), 10_000)
    rates = [float(schedule(step)) for step in (500, 1000, 5500, 10_000)]
    assert rates == pytest.approx([5e-4, 1e-3, 5e-4, 1e-6], rel=2e-3)
    labels = np.zeros((4, 15))
    labels[0, 2:] = 1
    weights = class_weights(labels)
    assert weights["expression"][:2].tolist() == [1, 3] and (weights["au"] == 3).all()


def test_augmentation_mirrors_half_and_jitters_four_in_five():
    faces = np.zeros((400, 112, 112, 3), np.uint8)
    faces[:, :, :56] = 200, 120, 60
    augment = jax.jit(partial(paper_augmentation, tiny_config("", model__image_size=56)))
    images = np.asarray(augment(jax.random.key(0), BATCH._replace(faces=faces / np.float32(255))))
    mirrored = images[:, 28, 5, 0] < images[:, 28, -5, 0]
    colours = np.where(mirrored[:, None], images[:, 28, -5], images[:, 28, 5])
    assert mirrored.mean() == pytest.approx(0.5, abs=0.07)
    assert (np.abs(colours - faces[0, 0, 0] / 255).max(axis=1) > 1e-4).mean() == pytest.approx(
        0.8, abs=0.06
    )


def test_the_initial_state_learns_only_where_a_video_opens(paper):
    step, state = paper
    for opens in (BATCH.opens, np.zeros(16, bool)):
        moments = take(step, state, BATCH._replace(opens=opens))[0].opt_state["adam"].mu
        assert moments["initial_state/va"].any() == opens.any()
