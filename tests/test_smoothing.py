from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from footage import assert_same, write_video
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import make_rows, random_faces, tiny_model

from twoaspect_jax.data.clips import ClipSampler
from twoaspect_jax.data.folder import Split
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.rows import predict_rows
from twoaspect_jax.model.assembly import assemble

TIME_AWARE = {"time_aware": True, "initial_state": False}


@cache
def predictor(**settings):
    return Predictor([tiny_model(**settings)])


def video(count, seed=0):
    rng = np.random.default_rng(seed)
    starts = (rng.random(count) < 0.02) | (np.arange(count) == 0)
    return rng.standard_normal((count, 1, 22), np.float32), rng.integers(1, 20, count), starts


@given(count=st.integers(2, 700), seed=st.integers(0, 99), time_aware=st.booleans(), data=st.data())
def test_a_cut_anywhere_changes_nothing(count, seed, time_aware, data):
    smooth = predictor(**TIME_AWARE if time_aware else {}).smooth_one_way
    columns, cut = video(count, seed), data.draw(st.integers(1, count - 1))
    head = smooth(*(column[:cut] for column in columns))
    tail = smooth(*(column[cut:] for column in columns), head[-1])
    np.testing.assert_allclose(np.vstack([head, tail]), smooth(*columns), atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"smoothing": "bts"}, {"smoothing": "bts", **TIME_AWARE}])
def test_no_state_passes_between_videos(settings):
    logits, gaps, _ = video(600)
    logits[:300] = logits[590:] = np.nan
    together = predictor(**settings).smooth(logits, gaps, np.isin(np.arange(600), (0, 300, 590)))
    alone = predictor(**settings).smooth(logits[300:590], gaps[300:590], np.arange(290) == 0)
    assert np.isfinite(alone).all()
    np.testing.assert_allclose(together[300:590], alone, atol=1e-6)


def test_two_way_smoothing_is_exact_over_a_long_video():
    logits, gaps, starts = video(700)
    saved = tiny_model(smoothing="bts", **TIME_AWARE)
    in_one_scan = assemble(saved.spec, saved.weights).smooth(logits[:, 0], gaps, starts)
    np.testing.assert_allclose(
        Predictor([saved]).smooth(logits, gaps, starts)[:, 0], in_one_scan, atol=1e-5
    )

    forward = predictor(smoothing="bts", **TIME_AWARE).smooth  # both passes start alike
    first = np.arange(700) == 0
    mirrored = forward(logits[::-1], np.append(0, gaps[:0:-1]), first)[::-1]
    np.testing.assert_allclose(mirrored, forward(logits, gaps, first), atol=1e-5)


def test_the_papers_smoothing_is_the_case_of_equal_gaps():
    timed = tiny_model(time_aware=True)
    span = np.log(1 / np.log(1 + 1 / 5))  # mu = 5
    spans = {n: np.full_like(w, span) for n, w in timed.weights.items() if "log_span" in n}
    logits, gaps, starts = video(50)
    found = Predictor([replace(timed, weights=timed.weights | spans)]).smooth(
        logits, np.ones(50), starts
    )
    np.testing.assert_allclose(found, predictor().smooth(logits, gaps, starts), atol=1e-5)


def test_sparse_and_dense_frames_of_one_video_agree():
    logits, gaps, _ = video(30)
    gaps[0] = 1
    dense = np.repeat(logits, gaps, axis=0)  # each value holds over the gap before it
    smooth = predictor(**TIME_AWARE).smooth
    at_every_frame = smooth(dense, np.ones(len(dense)), np.arange(len(dense)) == 0)
    np.testing.assert_allclose(
        at_every_frame[gaps.cumsum() - 1], smooth(logits, gaps, np.arange(30) == 0), atol=1e-5
    )


def test_the_initial_state_opens_videos_and_no_other_clip():
    saved, (logits, gaps, _) = tiny_model(), video(12)
    starts, opens = np.arange(12) % 4 == 0, np.arange(12) == 4
    in_training = assemble(saved.spec, saved.weights).smooth(logits[:, 0], gaps, starts, opens)
    np.testing.assert_allclose(in_training[::8], logits[::8, 0], atol=1e-6)
    in_use = predictor().smooth(logits, gaps, starts)[:, 0]
    np.testing.assert_allclose(in_training[4:8], in_use[4:8], atol=1e-6)
    assert np.abs(in_use[4] - logits[4, 0]).mean() > 0.1


def test_only_the_first_row_of_a_longer_video_opens_in_training():
    videos, frames = ["long"] * 20 + ["photo"] + ["twice"] * 2, [*range(20), 1, 1, 1]
    sampler = ClipSampler(make_rows(videos, frames), batch_size=23, clip_length=3, seed=0)
    for plan in map(sampler.batch, range(5)):
        assert plan.starts.sum() > 7 and list(plan.rows[plan.opens]) == [0]
        assert plan.starts[plan.opens].all()


def test_a_video_of_one_frame_is_a_photo(aligned, tmp_path):
    (face,), folder = random_faces(1), tmp_path / "video"
    folder.mkdir()
    Image.fromarray(face).save(folder / "1.png")
    photo = list(aligned.predict(folder / "1.png"))
    assert_same(aligned.predict(folder), photo)
    assert_same(aligned.predict_frames([face]), photo)
    assert_same(aligned.predict(write_video(tmp_path / "one.mp4", [face])), photo)
    split = Split(make_rows(["video"], [1]), np.array([folder / "1.png"]))
    assert predict_rows(aligned.predictor, split).outputs[0, 0] == pytest.approx(
        photo[0].faces[0].valence
    )


def test_logits_do_not_depend_on_the_batch_size():
    faces = random_faces(11)
    wanted = predictor().logits(faces)
    assert wanted.std(axis=0).min() > 1e-3
    for size in (1, 7):
        np.testing.assert_allclose(
            predictor().with_batch_size(size).logits(faces), wanted, rtol=1e-5, atol=1e-5
        )


def test_mirror_averaging_and_ensembles():
    faces, models = random_faces(5), [tiny_model(0), tiny_model(1, smoothing="bts")]
    both_ways = (predictor().logits(faces) + predictor().logits(faces[:, :, ::-1])) / 2
    np.testing.assert_allclose(
        Predictor(models[:1], mirror=True).logits(faces), both_ways, atol=1e-4
    )

    def outputs(members):
        predictor = Predictor(members)
        return predictor.outputs(
            predictor.smooth(predictor.logits(faces), np.ones(5), np.arange(5) == 0)
        )

    np.testing.assert_allclose(
        outputs(models), (outputs(models[:1]) + outputs(models[1:])) / 2, atol=1e-6
    )
