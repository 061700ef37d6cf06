"""Workdirs that are not on a plain disk: buckets, mounted or by address, and Google Drive."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kill_and_resume
import pytest
from local_servers import Bucket, serve
from support import HEADLESS, optional, tiny_command, tiny_config

from twoaspect_jax.errors import UserError
from twoaspect_jax.training import loop, saving
from twoaspect_jax.training.checkpoint_writer import CheckpointWriter
from twoaspect_jax.training.loop import train_and_evaluate
from twoaspect_jax.weights.checkpoints import saved_steps
from twoaspect_jax.workdir import read_metrics


@pytest.fixture
def bucket():
    optional("gcsfs")
    with serve(Bucket, objects={}) as server:
        # With these, no client looks for credentials, or for any host but this one.
        environment = os.environ | {
            "STORAGE_EMULATOR_HOST": server.address,
            "TENSORSTORE_GCS_HTTP_URL": server.address,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "FSSPEC_GCS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
        }
        environment.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
        server.run = lambda command, folder: subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200
        )
        yield server


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_and_equals_one_on_a_disk(bucket, workdir, data, tmp_path):
    address, objects = "gs://bucket/my run", bucket.objects
    trained = bucket.run(tiny_command(data, address), tmp_path)
    assert trained.returncode == 0, trained.stderr

    record = "my run/checkpoints/{}/record/record.json"
    objects[record.format(40)] = objects[record.format(30)]  # as if cut off
    objects[record.format(30)] = b"{", 1
    resumed = bucket.run(tiny_command(data, address), tmp_path)
    assert resumed.returncode == 0 and "30 is damaged" in resumed.stderr, resumed.stderr
    assert not list(tmp_path.iterdir())

    command = [sys.executable, "-m", "twoaspect_jax"]
    assert bucket.run([*command, "export", address, "--out", "model"], tmp_path).returncode == 0
    assert "The best epoch" in (tmp_path / "model" / "README.md").read_text()
    assert bucket.run([*command, "report", address, "--out", "r.html"], tmp_path).returncode == 0
    assert (
        "no bucket gs://bukcet"
        in bucket.run([*command, "report", "gs://bukcet/x", "--out", "r"], tmp_path).stderr
    )

    for name, (content, _) in objects.items():
        if not name.endswith("/"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
    copy = tmp_path / "my run"
    assert kill_and_resume.differences(workdir, copy) == [] and not (copy / ".trial").exists()
    assert [r["step"] for r in read_metrics(copy)] == [r["step"] for r in read_metrics(workdir)]
    assert b"validation/score" in max(copy.glob("tensorboard/events.*")).read_bytes()
    assert list(copy.glob("damaged/*/30"))


def test_other_addresses_are_refused(data, workdir, cli):
    with pytest.raises(UserError, match="address of an unknown kind"):
        train_and_evaluate(tiny_config(data), "s3://bucket/run")
    assert (
        "only a workdir may be in a bucket" in cli("export", workdir, "--out", "gs://bucket/m")[2]
    )


def test_a_mount_that_cannot_rename_folders_is_refused_before_training(data, tmp_path, monkeypatch):
    rename = os.rename

    def files_only(source, target):
        if Path(source).is_dir():
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
        rename(source, target)

    monkeypatch.setattr(os, "rename", files_only)
    monkeypatch.setattr(loop.splits, "load_data", lambda _: pytest.fail("the run went on"))
    with pytest.raises(UserError, match=r"not supported.*\n.*gs://BUCKET") as error:
        train_and_evaluate(tiny_config(data), tmp_path)
    assert "space" not in str(error.value) and not (tmp_path / ".trial").exists()


def test_a_run_stops_once_another_has_started_in_its_workdir(data, tmp_path, monkeypatch):
    validate, record = loop.validate, tmp_path / "run.json"

    def while_another_starts(*arguments):
        run = json.loads(record.read_text())
        record.write_text(json.dumps(run | {"launches": 2 * run["launches"]}))
        return validate(*arguments)

    monkeypatch.setattr(loop, "validate", while_another_starts)
    with pytest.raises(UserError, match="Another run has started"):
        train_and_evaluate(tiny_config(data), tmp_path)
    assert saved_steps(tmp_path) == []


@pytest.mark.slow
def test_a_run_on_drive_saves_seldom_and_loses_neither_its_best_nor_its_place(
    data, tmp_path, monkeypatch
):
    written, save, run = [], CheckpointWriter.save, tmp_path / "MyDrive" / "run"

    def counted(self, checkpoint):
        written.append(checkpoint.step)
        save(self, checkpoint)

    def train(folder, epochs):
        """Scores rise up to epoch 41, and then fall."""

        def scripted(model, *_):
            epoch = next(epochs)
            return model, dict.fromkeys(figures, 0) | {"score": -abs(epoch - 41)}

        monkeypatch.setattr(loop, "validate", scripted)
        return train_and_evaluate(
            tiny_config(data, **HEADLESS, train__epochs=100, train__steps_per_epoch=1), folder
        )

    def until_disconnected():
        yield from range(1, 44)
        raise ConnectionError

    figures = "ccc_valence", "ccc_arousal", "f1_expression", "f1_au", "accuracy_expression"
    monkeypatch.setattr(CheckpointWriter, "save", counted)
    assert train(run, iter(range(1, 101)))["epoch"] == 41
    assert written == [9, 18, 27, 36, 41, 45, 54, 63, 72, 81, 90, 99, 100]
    assert saved_steps(run) == [41, 99, 100]

    unbroken = shutil.move(run, tmp_path / "unbroken")
    with monkeypatch.context() as killed, pytest.raises(ConnectionError):
        # Unlike an error, a disconnection gives no chance to write the best epoch that waits.
        killed.setattr(saving.Saver, "close", lambda saver: saver._writer.close())
        train(run, until_disconnected())
    train(run, iter(range(37, 101)))
    assert kill_and_resume.differences(unbroken, run) == [] and saved_steps(run) == [41, 99, 100]


@pytest.mark.parametrize(
    ("folder", "size", "saves"),
    [
        ("/content/runs", 160e6, 0),
        ("/content/drive/MyDrive/runs", 160e6, 12),
        ("/content/gdrive/Shareddrives/lab/runs", 600e6, 4),
        ("/content/drive/My Drive/runs", 1600e6, 2),
    ],
)
def test_larger_models_save_less_often_on_drive(folder, size, saves):
    assert saving.default_max_saves(Path(folder), size) == saves
