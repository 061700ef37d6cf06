"""Runs learn what their labels say, from the rows that they should."""

import shutil

import numpy as np
import pytest
from PIL import Image
from support import make_rows, random_labels, tiny_config, write_lines

from twoaspect_jax.data.annotations import format_row
from twoaspect_jax.data.clips import ClipSampler
from twoaspect_jax.data.splits import load_data
from twoaspect_jax.errors import UserError
from twoaspect_jax.training import loop
from twoaspect_jax.training.loop import train_and_evaluate


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Red is valence, green is arousal and the AUs, and blue is the expression."""
    root, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split, videos in (("training", 12), ("validation", 4)):
        lines = []
        for video, frame in rng.permutation(list(np.ndindex(videos, 20))):
            red, green, blue = *rng.uniform(-1, 1, 2), rng.integers(2)
            name = f"{split}{video}/{30 * frame}.png"
            (root / "cropped_aligned" / name).parent.mkdir(parents=True, exist_ok=True)
            colour = int(128 + 100 * red), int(128 + 100 * green), int(50 + 150 * blue)
            Image.new("RGB", (112, 112), colour).save(root / "cropped_aligned" / name)
            lines.append(
                ",".join(format_row(name, np.array([red, green, blue, *[green > 0] * 12])))
            )
        write_lines(root / f"{split}_set_annotations.txt", *lines)
    return root


@pytest.mark.parametrize("interaction", ["double", "none"])
@pytest.mark.slow
def test_a_run_learns_every_task(colours, tmp_path, interaction):
    config = tiny_config(
        colours,
        model__interaction=interaction,
        model__regions=4,
        model__region_width=24,
        model__time_aware=True,  # rows lie far apart, so that each speaks for itself
        train__augment=False,
        train__epochs=1,
        train__steps_per_epoch=500,
        train__learning_rate=0.004,
    )
    scores = train_and_evaluate(config, tmp_path)
    for name in ("ccc_valence", "ccc_arousal", "accuracy_expression", "f1_au"):
        assert scores[name] > 0.85, name


def test_with_balance_every_class_still_weighs_the_same(own_data, tmp_path):
    labels = random_labels(2000)
    labels[:, 2] = labels[:, 3] = np.arange(2000) % 200 >= 180
    rows = make_rows([f"v{i // 200}" for i in range(2000)], range(2000), labels)
    for balance in (0, 0.5, 1):
        sampler = ClipSampler(rows, 100, clip_length=8, seed=0, balance=balance)
        weights = loop.balanced_weights(labels, rows.label_set, sampler.exposure())
        shown = np.concatenate([sampler.batch(step).rows for step in range(400)])
        common, rare = np.bincount(labels[shown, 2].astype(int))
        assert rare * weights["expression"][1] == pytest.approx(
            common * weights["expression"][0], rel=0.1
        )
        assert rare * weights["au"][0] == pytest.approx(common, rel=0.1)

    plain, balanced = (
        loop.Run(tiny_config(own_data, data__balance=balance), tmp_path).train_step.class_weights
        for balance in (0.0, 1.0)
    )
    assert balanced["expression"].mean() < plain["expression"].mean() / 1.5


@pytest.mark.parametrize("folds", [0, 2])
def test_a_video_in_both_splits_is_refused(own_data, folds):
    seen = (own_data / "training_set_annotations.txt").read_text().splitlines()[1]
    with (own_data / "validation_set_annotations.txt").open("a") as file:
        file.write(seen + "\n")
    with pytest.raises(UserError, match="Video training-0 is in both splits"):
        load_data(tiny_config(own_data, data__folds=folds).data)


def test_images_may_lie_elsewhere_or_be_skipped(data, own_data, tmp_path):
    moved = {"training-1": tmp_path / "disk 1", "validation-0": tmp_path / "disk 2"}
    for video, folder in moved.items():
        shutil.move(own_data / "cropped_aligned" / video, folder / video)
    with pytest.raises(UserError, match=r"training-1/.* is missing"):
        load_data(tiny_config(own_data).data)

    whole = load_data(tiny_config(data).data)
    folders = ",".join(map(str, moved.values()))
    found = load_data(tiny_config(own_data, data__image_folders=folders).data)
    fewer = load_data(tiny_config(own_data, data__skip_missing_images=True).data)
    for wanted, elsewhere, skipping in zip(whole, found, fewer, strict=True):
        present = wanted[~np.isin(wanted.rows.videos, list(moved))]
        assert 0 < len(present.rows) < len(wanted.rows)
        for a, b in ((wanted, elsewhere), (present, skipping)):
            everything = np.arange(len(a.rows))
            np.testing.assert_array_equal(a.rows.labels, b.rows.labels)
            np.testing.assert_array_equal(a.faces(everything), b.faces(everything))
