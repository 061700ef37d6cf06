"""What keeps an accelerator from waiting: faces that stay decoded, and saves that are spaced."""

import errno
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from support import tiny_config

from twoaspect_jax.data import dataset, decoded
from twoaspect_jax.data.splits import load_data
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import cache_folder
from twoaspect_jax.prefetch import prefetch
from twoaspect_jax.training import loop, saving
from twoaspect_jax.weights.checkpoints import latest_checkpoint


@pytest.fixture
def decodings(monkeypatch):
    calls, decode = [], dataset.decode
    monkeypatch.setattr(dataset, "decode", lambda data: calls.append(1) or decode(data))
    return calls


@pytest.mark.parametrize("room", [0, 25, 1000])
def test_faces_are_decoded_once_as_far_as_there_is_room(data, decodings, room):
    split = load_data(tiny_config(data).data)[0]
    split = split[np.unique(split.index, return_index=True)[1][20:80]]  # some rows repeat an image
    wanted, files = split.faces(np.arange(60)), set(cache_folder("data").iterdir())
    kept = split.keeping_decoded(room)
    batches = [*np.random.default_rng(0).integers(0, 60, (12, 16)), np.arange(60)]
    for rows, faces in zip(batches, prefetch(kept.faces, batches, threads=4), strict=True):
        np.testing.assert_array_equal(faces, wanted[rows])
        faces[...] = 0  # a caller's to change
    decodings.clear()
    np.testing.assert_array_equal(kept.faces(np.arange(60)), wanted)
    assert len(decodings) == max(60 - room, 0)
    assert set(cache_folder("data").iterdir()) == files  # nothing for a kill to leave behind


def test_a_disk_that_fills_up_only_stops_the_keeping(data):
    split = load_data(tiny_config(data).data)[0]
    kept, rows = split.keeping_decoded(30), np.arange(30)
    file = kept.decoded._file

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for write in (lambda faces: file.write(faces[: 5 * decoded.FACE_BYTES // 2]), full, file.write):
        kept.decoded._file = SimpleNamespace(write=write)
        np.testing.assert_array_equal(kept.faces(rows), split.faces(rows))
    np.testing.assert_array_equal(kept.faces(rows), split.faces(rows))


def test_room_is_the_least_of_budget_memory_and_disk(monkeypatch):
    face = decoded.FACE_BYTES
    monkeypatch.setattr(decoded.shutil, "disk_usage", lambda _: SimpleNamespace(free=40 * face))
    limits = [(7 * face, 100 * face), (99 * face, 30 * face), (99 * face, 100 * face)]
    assert [decoded.faces_that_fit(*limit) for limit in limits] == [7, 15, 20]


def test_a_run_on_kept_faces_with_spaced_saves_gives_the_same(data, workdir, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "on_accelerator", lambda: True)
    run = []
    monkeypatch.setattr(
        loop.Run, "train", lambda r, train=loop.Run.train: run.append(r) or train(r)
    )
    loop.train_and_evaluate(tiny_config(data, train__save_pause_seconds=600.0), tmp_path)
    assert run[0].training.decoded and run[0].validation.decoded
    found, wanted = latest_checkpoint(tmp_path), latest_checkpoint(workdir)
    assert found.scores == wanted.scores
    np.testing.assert_equal(found.model.weights, wanted.model.weights)


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Offers an epoch's score every 25 seconds, and gives the steps that were written."""
    written, clock = [], SimpleNamespace(monotonic=lambda: 0)
    writer = SimpleNamespace(save=lambda c: written.append(c.step), wait=list, close=list)
    monkeypatch.setattr(saving, "CheckpointWriter", lambda _: writer)
    monkeypatch.setattr(saving, "time", clock)

    def run(scores, finishes=True, before_save=lambda last: None):
        with closing(saving.Saver(tmp_path, range(99), 0, 60, before_save)) as saver:
            for step, score in enumerate(scores, 1):
                clock.monotonic = lambda step=step: 25 * step
                checkpoint = SimpleNamespace(step=step, scores={"score": score})
                saver.offer(checkpoint, last=finishes and step == len(scores))
        return written

    run.written = written
    return run


def test_saves_are_a_pause_apart_and_keep_the_best(offer):
    assert offer([1, 3, 2, 2, 1, 1, 1, 1]) == [1, 2, 4, 7, 8]


def test_a_run_that_fails_keeps_its_best_epoch(offer):
    assert offer([1, 3, 2], finishes=False) == [1, 2]


def test_a_run_that_was_taken_over_writes_no_waiting_epoch(offer):
    def refuse_later(_):
        if offer.written:
            raise UserError("taken over")

    with pytest.raises(UserError, match="taken over"):
        offer([1, 3, 2], finishes=False, before_save=refuse_later)
    assert offer.written == [1]
