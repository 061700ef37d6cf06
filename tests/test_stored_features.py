"""A frozen backbone's maps are computed once, and change no result."""

import dataclasses
import os
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from support import HEADLESS, tiny_config, tiny_model

import twoaspect_jax
from twoaspect_jax.data.folder import open_split
from twoaspect_jax.data.splits import load_data
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.rows import predict_rows
from twoaspect_jax.training import map_files
from twoaspect_jax.training.feature_store import FeatureStore
from twoaspect_jax.training.loop import Run, train_and_evaluate
from twoaspect_jax.training.map_files import MapFile
from twoaspect_jax.weights.checkpoints import latest_checkpoint
from twoaspect_jax.weights.loading import load_model

MAP_BYTES = 2 * 2 * 48 * 4  # the tiny model's


@pytest.fixture(autouse=True)
def features(tmp_path, monkeypatch):
    (tmp_path / "features").mkdir()
    monkeypatch.setattr(map_files, "cache_folder", lambda _: tmp_path / "features")
    return tmp_path / "features"


@pytest.fixture
def computed(monkeypatch):
    """How many faces each call of the backbone had."""
    counts, feature_maps = [], Predictor.feature_maps

    def counting(self, faces):
        counts.append(len(faces))
        return feature_maps(self, faces)

    monkeypatch.setattr(Predictor, "feature_maps", counting)
    return counts


def frozen(data, **changes):
    return tiny_config(data, **HEADLESS, model__freeze_backbone=True, **changes)


def stored_bytes(features):
    return sum(file.stat().st_size for file in features.glob("*.maps"))


def filled(split, model=None, ids=range(100), budget=1e9, **options):
    store = FeatureStore(Predictor([model or tiny_model()], 32, **options))
    store.fill([(split, np.array(ids))], budget)
    return store


def weights_after(config, folder):
    train_and_evaluate(config, folder)
    return latest_checkpoint(folder).model.weights


@pytest.mark.slow
def test_a_run_is_the_same_with_all_some_or_none_of_its_maps_stored(
    data, tmp_path, features, computed
):
    results = []
    for budget in (0, 200 * MAP_BYTES, 1e9, 1e9):
        computed.clear()
        config = frozen(data, train__store_gb=budget / 1e9, eval__mirror=True)
        results.append(weights_after(config, tmp_path / str(len(results))))
        jax.tree.map(np.testing.assert_array_equal, results[-1], results[0])
        assert budget - MAP_BYTES <= stored_bytes(features) <= budget or budget == 1e9
    assert not computed  # in the last run

    split = open_split(data, "validation")
    from_faces = predict_rows(Predictor([load_model(tmp_path / "3")], 32), split).scores()
    summary = train_and_evaluate(config, tmp_path / "3")
    assert summary["score"] == pytest.approx(from_faces["score"], abs=1e-5)


@pytest.mark.slow
def test_stored_features_train_as_faces_do(data, tmp_path, features):
    settings = {"train__augment": False, "train__epochs": 1}
    from_faces = weights_after(
        frozen(data, train__store_features=False, **settings), tmp_path / "a"
    )
    assert not stored_bytes(features)
    from_maps = weights_after(frozen(data, **settings), tmp_path / "b")
    assert stored_bytes(features) > 0
    for name, wanted in from_faces.items():
        np.testing.assert_allclose(from_maps[name], wanted, atol=2e-4, err_msg=name)


@pytest.mark.slow
def test_half_of_the_faces_are_mirrored_and_a_configs_own_augmentation_still_runs(data, tmp_path):
    run = Run(frozen(data), tmp_path)
    faces = np.concatenate([run.training.faces(run.sampler.batch(s).rows) for s in range(9)])
    maps = np.concatenate([run.stored.for_step(step, np.arange(16)) for step in range(9)])
    predictor = Predictor([run._find_start().model], 32)
    plain, mirrored = (
        (predictor.feature_maps(views) == maps).all(axis=(1, 2, 3))
        for views in (faces, faces[:, :, ::-1])
    )
    assert (plain != mirrored).all() and 0.35 < mirrored.mean() < 0.65

    config, seen = frozen(data), []
    config.train.augmentation = lambda config, key, batch: seen.append(1) or batch.faces
    assert not Run(config, tmp_path).stored_training and seen


def test_the_key_has_the_weights_the_preprocessing_the_code_and_the_images(own_data, computed):
    def split():
        return load_data(tiny_config(own_data).data)[1]

    def is_new(model, **options):
        computed.clear()
        filled(split(), model, range(2), **options)
        return bool(computed)

    model = tiny_model()
    assert is_new(model) and not is_new(tiny_model(regions=4, smoothing="none"))
    one = "backbone/layers/3/bn/bias"
    assert is_new(dataclasses.replace(model, weights=model.weights | {one: model.weights[one] + 1}))
    assert is_new(tiny_model(mean=(0.5, 0.5, 0.4))) and is_new(tiny_model(image_size=31))
    assert is_new(model, precision="bfloat16")
    for gain in (1, 2):
        entry = twoaspect_jax.Backbone(lambda rngs, g=gain: nnx.Sequential(lambda x: g * x), 3)
        twoaspect_jax.register_backbone("own", entry)
        assert is_new(tiny_model(backbone="own", interaction="none"))
    Image.new("RGB", (112, 112)).save(next(own_data.glob("*/validation-0/*.jpg")))
    assert is_new(model)


@pytest.mark.parametrize(("maps_left", "ids_left"), [(70.5, 64), (100, 64.5), (10.5, 100), (9, 0)])
def test_after_a_kill_only_what_was_lost_is_computed(data, features, computed, maps_left, ids_left):
    split, ids = load_data(tiny_config(data).data)[0], np.arange(100)
    whole = filled(split).maps(split, ids)
    os.truncate(next(features.glob("*.maps")), int(maps_left * MAP_BYTES))
    os.truncate(next(features.glob("*.ids")), int(ids_left * 8))
    computed.clear()
    np.testing.assert_array_equal(filled(split).maps(split, ids), whole)
    assert sum(computed) == 100 - int(min(maps_left, ids_left))
    assert stored_bytes(features) == 100 * MAP_BYTES


def test_the_oldest_files_make_room_and_a_reader_keeps_its_own(data, features):
    split, budget = load_data(tiny_config(data).data)[0], 250 * MAP_BYTES
    first, second = (filled(split, tiny_model(seed), budget=budget) for seed in (0, 1))
    wanted = second.maps(split, np.arange(100))
    os.utime(second._file(split).path, (0, 0))
    filled(split, tiny_model(2), budget=0)
    assert stored_bytes(features) == 200 * MAP_BYTES
    assert filled(split, tiny_model(2), budget=budget).holds_all
    assert first._file(split).path.exists() and not second._file(split).path.exists()
    np.testing.assert_array_equal(second.maps(split, np.arange(100)), wanted)


def test_half_of_the_disk_stays_free(data, features, monkeypatch, caplog):
    usage = shutil.disk_usage(features)._replace(free=60 * MAP_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert not filled(load_data(tiny_config(data).data)[0]).holds_all
    assert stored_bytes(features) == 30 * MAP_BYTES and "70 feature maps" in caplog.text


def test_bfloat16_maps_come_back_as_they_were():
    maps = np.arange(12).reshape(3, 1, 2, 2).astype(ml_dtypes.bfloat16)
    file = MapFile("name", maps.shape[1:], maps.dtype)
    file.append(np.array([7, 2, 5]), maps)
    file.open()
    assert file.has(np.arange(9)).nonzero()[0].tolist() == [2, 5, 7]
    np.testing.assert_array_equal(file.read(np.array([[2, 7]])), maps[np.array([[1, 0]])])
