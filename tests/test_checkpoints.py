"""A checkpoint is readable wherever it lies, and is given up only on evidence of damage."""

import errno
import os
import shutil
from pathlib import Path

import kill_and_resume
import orbax.checkpoint as ocp
import pytest
from support import TESTS, tiny_config

from twoaspect_jax.errors import UserError
from twoaspect_jax.training.checkpoint_writer import CheckpointWriter
from twoaspect_jax.training.loop import train_and_evaluate
from twoaspect_jax.weights import checkpoints


def snapshot(workdir):
    files = (path for path in workdir.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


@pytest.mark.slow
def test_any_path_works(workdir, own_data, tmp_path, monkeypatch, cli):
    study = tmp_path / os.fsdecode(b"[2027] study */{a,b}? 50%20#|@2 \\ 'caf\xc3\xa9' \xe9:")
    study.mkdir(parents=True)
    monkeypatch.setenv("TWOASPECT_CACHE", str(study / "cache"))
    config = tiny_config(shutil.move(own_data, study), train__profile_steps=1)
    train_and_evaluate(config, study / "run")
    shutil.rmtree(study / "run" / "checkpoints" / "30")
    train_and_evaluate(config, study / "run")
    assert kill_and_resume.differences(workdir, study / "run") == []
    assert list((study / "run").rglob("*.xplane.pb"))
    for _ in range(2):
        assert cli("report", study / "run", "--out", tmp_path / "report.html")[0] == 0


def test_format_1_opens_although_brackets_cost_it_its_index():
    workdir = TESTS / "formats/1/workdir_from_brackets"
    assert not list(workdir.glob("checkpoints/*/*/manifest.ocdbt"))
    assert checkpoints.latest_checkpoint(workdir).training["step"] == 3


def test_a_checkpoint_that_does_not_read_back_displaces_none(own_workdir, monkeypatch):
    latest, before = checkpoints.latest_checkpoint(own_workdir), snapshot(own_workdir)
    save = ocp.Checkpointer.save

    def losing_data(self, folder, **arguments):
        save(self, folder, **arguments)
        shutil.rmtree(folder / "training" / "d")

    monkeypatch.setattr(ocp.Checkpointer, "save", losing_data)
    writer = CheckpointWriter(own_workdir)
    writer.save(checkpoints.Checkpoint(40, latest.model, latest.training, {"score": 3}))
    with pytest.raises(UserError, match="did not take a new one"):
        writer.close()
    assert snapshot(own_workdir) == before


@pytest.mark.parametrize("trouble", ["another Orbax", "permissions", "all damaged"])
def test_checkpoints_that_cannot_be_read_stop_the_run_and_stay(
    own_workdir, data, monkeypatch, trouble
):
    restore, read_bytes = ocp.Checkpointer.restore, Path.read_bytes

    def unknown_layout(self, folder):
        if folder.parent.name == "30":
            raise ValueError("DATA_LOSS: unknown version")
        return restore(self, folder)

    def denied(path):
        if "30" in path.parts:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return read_bytes(path)

    if trouble == "all damaged":
        for file in own_workdir.glob("checkpoints/*/model/manifest.ocdbt"):
            file.write_bytes(b"?")
    before = snapshot(own_workdir)
    message = {"another Orbax": "is whole, but Orbax", "permissions": "Permission denied"}
    with monkeypatch.context() as patch:
        if trouble == "another Orbax":
            patch.setattr(ocp.Checkpointer, "restore", unknown_layout)
        if trouble == "permissions":  # a file's mode does not bind root
            patch.setattr(Path, "read_bytes", denied)
        with pytest.raises(UserError, match=message.get(trouble, "none was changed")):
            train_and_evaluate(tiny_config(data, train__epochs=4), own_workdir)
    assert snapshot(own_workdir) == before


def test_a_finished_run_without_checkpoints_keeps_its_results(own_workdir, data):
    shutil.rmtree(own_workdir / "checkpoints")
    with pytest.raises(UserError, match="results but no checkpoint"):
        train_and_evaluate(tiny_config(data), own_workdir)


def test_a_missing_array_is_refused(own_workdir, data):
    latest, writer = checkpoints.latest_checkpoint(own_workdir), CheckpointWriter(own_workdir)
    del latest.training["opt_state/adam/nu/classifiers/va/bias"]
    writer.save(latest)
    writer.close()
    with pytest.raises(UserError, match="opt_state/adam/nu/classifiers/va/bias"):
        train_and_evaluate(tiny_config(data, train__epochs=4), own_workdir)
