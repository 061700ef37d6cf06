"""LoRA, and what else best.py and small.py add to the paper's recipe."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import HEADLESS, make_rows, random_faces, tiny_config
from test_train_step import set_up, take

import twoaspect_jax
from twoaspect_jax.config import load_config
from twoaspect_jax.data import splits
from twoaspect_jax.errors import UserError
from twoaspect_jax.model.backbones.vit import ViT
from twoaspect_jax.model.regions import AttentionPooling
from twoaspect_jax.training import lora
from twoaspect_jax.training.augment import warp
from twoaspect_jax.training.loop import Run, steps_per_epoch, train_and_evaluate
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.weights.checkpoints import latest_checkpoint
from twoaspect_jax.weights.loading import load_model

small_vit = partial(ViT, width=8, heads=2, patch=8, grid=4)
ADAPTED = {"model__backbone": "small_vit", **HEADLESS}


@pytest.fixture(autouse=True)
def registered():
    entry = twoaspect_jax.Backbone(small_vit, 8, depth=2, can_average=True)
    twoaspect_jax.register_backbone("small_vit", entry)


@pytest.mark.parametrize(
    ("precision", "rematerialize", "tolerance"),
    [("float32", True, 1e-4), ("bfloat16", False, 0.05), ("float16", False, 0.01)],
)
@pytest.mark.slow
def test_loras_gradient_is_the_automatic_one(monkeypatch, precision, rematerialize, tolerance):
    config = tiny_config("", **ADAPTED, train__lora_rank=2, train__precision=precision)
    config.train.rematerialize = rematerialize

    def gradients():
        step, state = set_up(config)
        ups = {
            n: 0.3 * np.cos(np.arange(p.size, dtype="f")).reshape(p.shape)
            for n, p in state.params.items()
            if n.endswith(lora.UP)
        }
        state = state.replace(params=state.params | ups, loss_scale=np.float32(256))
        return lora.factors_in(take(step, state)[0].opt_state["adam"].mu)

    found = gradients()
    monkeypatch.setattr(lora, "attach", lambda *_: None)  # the gradient then runs through the sum
    wanted = gradients()
    assert len(wanted) == 2 * 2 * 6
    for name, gradient in wanted.items():
        assert 0 <= np.abs(found[name] - gradient).max() < tolerance * np.abs(gradient).max(), name


@pytest.mark.parametrize("average", [0.0, 0.9])
@pytest.mark.slow
def test_lora_changes_kernels_by_low_rank_and_resumes_exactly(data, tmp_path, average):
    config = tiny_config(data, **ADAPTED, train__lora_rank=2, train__epochs=2)
    config.train.average_decay = average
    train_and_evaluate(config, tmp_path)
    unbroken, start = latest_checkpoint(tmp_path), initial_model(config).weights
    shutil.rmtree(tmp_path / "checkpoints" / "20")
    train_and_evaluate(config, tmp_path)
    resumed = latest_checkpoint(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, resumed.model.weights, unbroken.model.weights)

    assert unbroken.model.weights.keys() == start.keys()
    for name in (name for name in start if name.startswith("backbone/")):
        change = unbroken.model.weights[name] - start[name]
        if "blocks" in name and name.endswith("kernel"):
            matrix = change.reshape(-1, 8) if "out/" in name else change.reshape(len(change), -1)
            assert np.linalg.matrix_rank(matrix, tol=1e-6) == 2, name
        else:
            assert not change.any(), name


def test_a_backbone_without_attention_trains_whole():
    state = set_up(tiny_config("", train__lora_rank=2))[1]
    assert not state.frozen and not lora.factors_in(state.params)


def test_a_vits_map_is_the_mean_over_its_last_blocks():
    @jax.jit
    def maps(x):
        sizes = (1, 1), (2, 1), (3, 1), (3, 2), (3, 9)
        models = [small_vit(depth=d, averaged=n, rngs=nnx.Rngs(0)) for d, n in sizes]
        return [model(x) for model in models]

    first, second, third, last_two, everything = maps(
        random_faces(1)[:, ::4, ::4][:, :16, :16] / 99
    )
    assert np.abs(second - third).max() > 0.1
    np.testing.assert_allclose(last_two, (second + third) / 2, atol=1e-5)
    np.testing.assert_allclose(everything, (first + second + third) / 3, atol=1e-5)


@pytest.mark.parametrize("side", [2, 6])
def test_pooled_regions_start_on_a_grid_at_any_size(side):
    pool = jax.jit(lambda x: AttentionPooling(3, 4, 8, rngs=nnx.Rngs(0))(x))
    attention, regions = pool(jnp.ones((2, side, side, 3)))
    quarters = attention[0].reshape(2, side // 2, 2, side // 2, 4).sum(axis=(1, 3)).reshape(4, 4)
    assert regions.shape == (2, 4, 8) and quarters.argmax(axis=0).tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(quarters.sum(axis=0), 1, rtol=1e-5)


def test_pooling_does_not_saturate_as_its_projection_grows():
    @jax.jit
    def pool(growth):
        pooling = AttentionPooling(3, 4, 8, rngs=nnx.Rngs(0))
        nnx.update(pooling.project, jax.tree.map(lambda p: growth * p, nnx.state(pooling.project)))
        return pooling(random_faces(2)[:, :4, :4] / 255)

    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-3), pool(1.0), pool(50.0))


def test_a_warp_turns_zooms_and_shifts():
    planes = np.random.default_rng(0).random((3, 1, 9, 9), np.float32)

    def warped(turn=0.0, zoom=1.0, down=0.0, right=0.0):
        return jax.jit(warp)(planes, *np.float32([turn, zoom, down, right]).reshape(4, 1, 1, 1))

    np.testing.assert_allclose(warped(np.pi / 2), np.rot90(planes, axes=(2, 3)), atol=1e-5)
    np.testing.assert_allclose(warped(zoom=2)[..., ::2, ::2], planes[..., 2:7, 2:7], atol=1e-5)
    shifted = warped(down=1 / 9, right=2 / 9)
    np.testing.assert_allclose(shifted[..., 1:, 2:], planes[..., :-1, :-2], atol=1e-5)


def test_small_sets_its_length_from_the_data():
    train = load_config("small").train
    few, many = (steps_per_epoch(train, rows) for rows in (100, 10_000))
    assert many == pytest.approx(10 * few, rel=0.01)
    train.steps_per_epoch = 7
    assert steps_per_epoch(train, 100) == 7
    assert steps_per_epoch(load_config("mtl").train, 257) == 2


def test_only_a_set_of_photos_is_spared_the_shortest_videos_limit():
    data, everything = load_config("mtl").data, np.ones(4, bool)
    assert splits._usable(make_rows(list("abcc"), [1, 1, 1, 1]), everything, data).all()
    with pytest.raises(UserError, match="no video has 10 such rows"):
        splits._usable(make_rows(list("abcc"), [1, 1, 1, 2]), everything, data)


@pytest.mark.slow
def test_class_weights_take_their_power(data, tmp_path):
    full, half = (
        Run(config, tmp_path).train_step.class_weights
        for config in (
            tiny_config(data, **HEADLESS, loss__class_weight_power=p) for p in (1.0, 0.5)
        )
    )
    assert full["expression"].max() > 2
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b**2, rtol=1e-5), full, half)


@pytest.mark.slow
def test_a_run_on_photos_is_the_start_of_a_run_on_video(data, tmp_path, cli):
    photos = tmp_path / "photos"
    (photos / "cropped_aligned").mkdir(parents=True)
    (photos / "label_set.json").write_text('{"expressions": ["Happiness", "Neutral"]}')
    for split in ("training", "validation"):
        lines = []
        for index, file in enumerate(sorted(data.glob(f"*/{split}-*/*.jpg"))[:20]):
            (photos / "cropped_aligned" / f"{split}{index}").mkdir()
            shutil.copy(file, photos / "cropped_aligned" / f"{split}{index}" / "1.jpg")
            lines.append(f"{split}{index}/1.jpg,{index % 2}")
        (photos / f"{split}_set_annotations.txt").write_text("\n".join(lines))

    def train(workdir, **settings):
        settings |= {"train.epochs": 1, "train.steps_per_epoch": 3, "train.batch_size": 8}
        flags = [f"--config.{name}={value}" for name, value in settings.items()]
        assert cli("train", "--config=best", *flags, f"--workdir={tmp_path / workdir}")[0] == 0
        return load_model(tmp_path / workdir)

    small = {"model.backbone": "small_vit", "model.image_size": 32}
    first = train("a", **small, **{"data.root": photos})
    frozen = {"model.weights": tmp_path / "a", "model.freeze_backbone": True}
    second = train("b", **frozen, **{"data.root": data})
    assert first.trained == ("expression",) and len(second.trained) == 15
    kernel = "backbone/blocks/0/expand/kernel"
    np.testing.assert_array_equal(second.weights[kernel], first.weights[kernel])
    happiness = [model.weights["classifiers/expression/kernel"] for model in (first, second)]
    np.testing.assert_allclose(happiness[1][:, 4], happiness[0][:, 0], atol=0.01)
