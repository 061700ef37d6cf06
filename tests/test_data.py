import json
import os
import shutil
import socket
import subprocess
import time

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    GOOD_ROW,
    make_rows,
    random_labels,
    tiny_command,
    tiny_config,
    tiny_flags,
    write_lines,
)

from twoaspect_jax import main
from twoaspect_jax.data import dataset
from twoaspect_jax.data.clips import ClipSampler
from twoaspect_jax.data.folder import open_split
from twoaspect_jax.data.folds import video_folds
from twoaspect_jax.data.splits import load_data
from twoaspect_jax.errors import UserError
from twoaspect_jax.prefetch import prefetch

TRAINING, VALIDATION = "training_set_annotations.txt", "validation_set_annotations.txt"


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    batch_size=st.integers(1, 24),
    clip_length=st.integers(1, 12),
    seed=st.integers(0, 99),
    which_pass=st.integers(0, 3),
)
def test_a_pass_has_every_row_once_in_whole_clips(
    lengths, batch_size, clip_length, seed, which_pass
):
    videos = np.repeat([f"v{i}" for i in range(len(lengths))], lengths)
    frames = np.concatenate([3 * np.arange(length) for length in lengths])
    rows = make_rows(videos, frames)[np.random.default_rng(seed).permutation(len(videos))]
    sampler = ClipSampler(rows, batch_size, clip_length, seed)
    steps = which_pass * sampler.steps_per_pass + np.arange(sampler.steps_per_pass)
    plans = [sampler.batch(step) for step in steps]

    assert sorted(np.concatenate([plan.rows for plan in plans])[: len(rows)]) == list(
        range(len(rows))
    )
    for plan in plans:
        assert len(plan.rows) == batch_size and plan.starts[0]
        assert (plan.gaps[~plan.starts] == 3).all()
        for clip in np.split(plan.rows, np.flatnonzero(plan.starts)[1:]):
            assert len(clip) <= clip_length and len(set(rows.videos[clip])) == 1
    fresh = ClipSampler(rows, batch_size, clip_length, seed)
    np.testing.assert_array_equal(fresh.batch(steps[-1]).rows, plans[-1].rows)


def test_balance_shows_a_rare_expression_as_often_as_a_common_one():
    labels = random_labels(1000)
    labels[:, 2] = np.arange(1000) >= 900
    rows = make_rows([f"v{i // 10}" for i in range(1000)], range(1000), labels)
    for balance, share in ((0, 0.1), (1, 0.5)):
        sampler = ClipSampler(rows, 100, 10, seed=0, balance=balance)
        drawn = np.concatenate([sampler.batch(step).rows for step in range(100)])
        assert labels[drawn, 2].mean() == pytest.approx(share, abs=0.05)


def test_folds_keep_recordings_whole_and_apart(data):
    folds = video_folds(np.array(["a_left", "b", "a_right", "c", "b"], object), 3)
    assert folds[0] == folds[2] and folds[1] == folds[4] and len(set(folds)) == 3
    splits = [load_data(tiny_config(data, data__folds=3, data__fold=k).data) for k in range(3)]
    assert all(not set(train.rows.videos) & set(held.rows.videos) for train, held in splits)
    assert sum(len(held.rows) for _, held in splits) == len(open_split(data, "training").rows)


def test_the_paper_trains_on_complete_rows_and_validates_on_all(data):
    training, validation = load_data(tiny_config(data, data__keep_partial_labels=False).data)
    assert (
        training.rows.complete.all()
        and not load_data(tiny_config(data).data)[0].rows.complete.all()
    )
    assert len(validation.rows) == len(open_split(data, "validation").rows)


def test_the_prepared_set_follows_its_source_and_leaves_it_alone(own_data, monkeypatch):
    def listing():
        return {path: path.stat().st_mtime_ns for path in own_data.rglob("*")}

    builds, build = [], dataset._build
    monkeypatch.setattr(dataset, "_build", lambda builder: builds.append(build(builder)))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the network was used"))
    before, split = listing(), open_split(own_data, "training")
    rows = np.random.default_rng(0).permutation(len(split.rows))
    for _ in range(2):
        np.testing.assert_array_equal(dataset.prepare(split).faces(rows), split.faces(rows))
    assert len(builds) == 1 and listing() == before

    cv2.imwrite(split.paths[5], np.full((224, 224, 3), (0, 0, 254), np.uint8))
    face = dataset.prepare(split).faces(np.array([5]))
    assert len(builds) == 2 and face.shape == (1, 112, 112, 3) and (face == (254, 0, 0)).all()


def test_another_copy_of_the_data_is_kept_until_nothing_has_read_it_for_a_week(
    own_data, monkeypatch
):
    """Hosts may each have their own copy, at one path, and share the cache."""

    def prepare_another_copy(modified):
        os.utime(split.paths[0], (modified, modified))
        return dataset.prepare(split)

    def read_on_a_new_thread(prepared):
        return next(prefetch(prepared.faces, [np.arange(9)]))

    split = open_split(own_data, "validation")
    read, unread = prepare_another_copy(1), prepare_another_copy(2)
    for prepared in (read, unread):
        np.testing.assert_array_equal(read_on_a_new_thread(prepared), split.faces(np.arange(9)))

    folders = [prepared.source._folder for prepared in (read, unread)]
    for folder in folders:
        os.utime(folder, (0, time.time() - dataset.UNUSED_SECONDS - 1))
    monkeypatch.setattr(dataset, "MARK_SECONDS", 0)
    read.faces(np.arange(9))
    prepare_another_copy(3)
    assert [folder.exists() for folder in folders] == [True, False]


@pytest.mark.slow
def test_a_broken_tensorflow_datasets_shows_its_cause(data, tmp_path):
    (tmp_path / "tensorflow_metadata.py").write_text("raise RuntimeError('protobuf is too old')")
    run = subprocess.run(tiny_command(data, "run"), cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1 and "protobuf is too old" in run.stderr
    assert "Traceback" not in run.stderr


def test_preparation_that_was_cut_off_starts_again(own_data, monkeypatch):
    def cut_off(*_):
        raise KeyboardInterrupt

    split = open_split(own_data, "validation")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dataset, "read_image", cut_off)
        dataset.prepare(split)
    np.testing.assert_array_equal(
        dataset.prepare(split).faces(np.arange(9)), split.faces(np.arange(9))
    )


def first_image(root):
    return root / "cropped_aligned" / (root / TRAINING).read_text().splitlines()[1].split(",")[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: first_image(root).unlink(), "line 2: .* is missing.*\n.*skip_missing_images"),
        (
            lambda root: first_image(root).write_bytes(first_image(root).read_bytes()[:1500]),
            "line 2: .*cut short",
        ),
        (lambda root: write_lines(root / TRAINING, GOOD_ROW[:20]), "line 2: 4 fields"),
        (
            lambda root: write_lines(root / VALIDATION, GOOD_ROW.replace(",7,", ",9,")),
            "line 2: expression",
        ),
        (lambda root: (root / VALIDATION).unlink(), f"has no {VALIDATION}"),
    ],
)
def test_bad_data_stops_the_run_before_training(own_data, tmp_path, capsys, spoil, message):
    spoil(own_data)
    with pytest.raises(UserError, match=message):
        load_data(tiny_config(own_data).data)
    with pytest.raises(SystemExit) as stop:
        main.main([*tiny_flags(own_data), f"--workdir={tmp_path / 'run'}"])
    assert stop.value.code == 1 and "error: " in capsys.readouterr().err
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_no_usable_row_names_the_mend(own_data):
    image = first_image(own_data).relative_to(own_data / "cropped_aligned")
    write_lines(own_data / TRAINING, f"{image},-5,-5,3" + ",-1" * 12)
    with pytest.raises(UserError, match=r"lines 2 to 2: .*keep_partial_labels"):
        load_data(tiny_config(own_data, data__keep_partial_labels=False).data)
    assert len(load_data(tiny_config(own_data).data)[0].rows) == 1  # a photo is not a short video
    frames = sorted((own_data / "cropped_aligned" / image.parent).iterdir())[:2]
    rows = [f"{image.parent / frame.name},-5,-5,3" + ",-1" * 12 for frame in frames]
    write_lines(own_data / TRAINING, *rows)
    with pytest.raises(UserError, match="min_video_rows"):
        load_data(tiny_config(own_data).data)


def test_check_reads_abaw3_names_and_split_image_folders(data, own_data, cli):
    (own_data / TRAINING).rename(own_data / "train_set.txt")
    (own_data / VALIDATION).rename(own_data / "validation_set.txt")
    shutil.move(
        own_data / "cropped_aligned/training-1", own_data / "cropped_aligned_new/training-1"
    )
    shutil.move(
        own_data / "cropped_aligned/training-2", own_data / "batch2/cropped_aligned/training-2"
    )
    status, out, _ = cli("check", own_data, "--json")
    assert status == 0 and out == cli("check", data, "--json")[1]
    counts = json.loads(out)["splits"]["training"]
    assert (counts["rows"], counts["videos"]) == (
        len((data / TRAINING).read_text().splitlines()) - 1,
        9,
    )


def test_check_lists_every_problem_at_once(own_data, cli):
    lines = (own_data / TRAINING).read_text().splitlines()
    first_image(own_data).write_bytes(b"")
    write_lines(own_data / VALIDATION, lines[-1], lines[-1], GOOD_ROW, "v/2.jpg,oops")
    status, out, errors = cli("check", own_data)
    assert status == 1 and "4 problems" in errors
    for problem in ("is empty", "line 4: v/1.jpg is missing", "line 5: 2 fields", "in both splits"):
        assert problem in out
