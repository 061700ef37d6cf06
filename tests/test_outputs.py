"""No command loses a file: neither another kind's, nor an earlier result, nor its own work."""

import csv
import shutil
import signal
import subprocess
import sys

import pytest
from footage import read_video, write_video
from PIL import Image
from support import random_faces, tiny_config, tiny_model

from twoaspect_jax import api
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference import pipeline
from twoaspect_jax.reports import overlay_file
from twoaspect_jax.training.loop import train_and_evaluate
from twoaspect_jax.weights.saved import write_model_folder

EVERY_OUTPUT = ("--out=out.csv", "--overlay=out.mp4", "--plot=out.png")


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Predicts with a two-way model, in a folder that holds a.mp4 and a.png."""
    monkeypatch.chdir(tmp_path)
    write_model_folder(tiny_model(smoothing="bts"), tmp_path / "model")
    write_video("a.mp4", random_faces(20))
    Image.fromarray(random_faces(1)[0]).save("a.png")
    return lambda *arguments: cli("predict", "model", *arguments, "--aligned")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def rows_in(path):
    return len(path.read_text().splitlines()) - 1


@pytest.mark.parametrize(
    "outputs",
    [
        ["--out", "b.mp4"],
        ["--out", "notes.csv"],
        ["--out", "new.csv", "--overlay", "b.mp4"],
        ["--out", "new.csv", "--plot", "a.png"],
        ["--out", "other.csv"],
    ],
)
def test_predict_replaces_no_file_of_another_kind(run, tmp_path, outputs):
    shutil.copy("a.mp4", "b.mp4")
    for name in ("notes.csv", "other.partial.csv"):
        (tmp_path / name).write_text("source,frame,rating\n")
    before = contents(tmp_path)
    status, _, errors = run(*outputs, "a.mp4")
    assert status == 1 and "so it would be lost" in errors and contents(tmp_path) == before


@pytest.mark.parametrize(
    ("overlay", "plot"),
    [
        (".mp4", ".png"),
        (".mov", ".pdf"),
        (".mkv", ".svg"),
        (".png", ".jpg"),
        (".jpg", ".png"),
        (".webp", ".png"),
        (".tif", ".png"),
    ],
)
def test_predict_replaces_its_own_files(run, tmp_path, overlay, plot):
    for _ in range(2):
        assert run("a.png", "--out=o.csv", f"--overlay=o{overlay}", f"--plot=p{plot}")[0] == 0
    assert set(contents(tmp_path)) == {"a.mp4", "a.png", "o.csv", f"o{overlay}", f"p{plot}"}
    assert rows_in(tmp_path / "o.csv") == 1


def test_submit_report_and_training_replace_no_other_file(cli, workdir, own_data, tmp_path):
    labels = own_data / "training_set_annotations.txt"
    copy, before = shutil.copy(labels, tmp_path / "parameters.txt"), labels.read_bytes()
    listed = ["--list", own_data / "validation_set_annotations.txt", "--images", own_data]
    for command in (["submit", workdir, *listed], ["report", workdir]):
        for file in (labels, copy):
            assert "so it would be lost" in cli(*command, "--out", file)[2]
    assert [cli("submit", workdir, *listed, "--out", tmp_path / "s.txt")[0] for _ in "12"] == [0, 0]
    with pytest.raises(UserError, match=r"holds parameters\.txt but no run\.json"):
        train_and_evaluate(tiny_config(own_data), tmp_path)
    (tmp_path / "run.json").write_text('{"theirs": 1}')
    with pytest.raises(UserError, match="another program's"):
        train_and_evaluate(tiny_config(own_data), tmp_path)
    assert labels.read_bytes() == copy.read_bytes() == before


def test_an_unwritable_output_is_found_before_the_work(run, monkeypatch):
    monkeypatch.setattr(api, "load", lambda *_, **__: pytest.fail("the work began"))
    assert "cannot be written" in run("a.mp4", "--out=o.csv", "--overlay=a.png/o.mp4")[2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_old_and_new_results(run, tmp_path, monkeypatch, number):
    run("a.mp4", *EVERY_OUTPUT)
    before, observe = contents(tmp_path), pipeline.observe

    def until_stopped(picture, *others):
        if picture.index == 11:
            signal.raise_signal(number)
        return observe(picture, *others)

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "observe", until_stopped)
        status, _, errors = run("a.mp4", *EVERY_OUTPUT)
    assert status == 130 and "is in out.partial.csv" in errors
    assert (
        rows_in(tmp_path / "out.partial.csv") == 12 and before.items() < contents(tmp_path).items()
    )
    assert run("a.mp4", *EVERY_OUTPUT)[0] == 0 and set(contents(tmp_path)) == set(before)


@pytest.mark.parametrize("share", [0, 0.5])
def test_results_with_gaps_replace_no_earlier_ones(run, tmp_path, share):
    run("a.mp4", *EVERY_OUTPUT)
    whole = (tmp_path / "a.mp4").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(whole[: int(share * len(whole))])
    before = contents(tmp_path)
    status, _, errors = run("cut.mp4", *EVERY_OUTPUT)
    assert status == 1 and "out.csv is from an earlier run" in errors
    assert before.items() <= contents(tmp_path).items()
    if share:
        assert (
            rows_in(tmp_path / "out.partial.csv")
            == len(read_video(tmp_path / "out.partial.mp4")[0])
            > 5
        )


def test_a_failing_overlay_costs_no_row(run, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(overlay_file, "draw_overlay", full)
    status, _, errors = run("a.mp4", *EVERY_OUTPUT)
    assert status == 1 and "out.mp4 could not be written: No space" in errors
    assert rows_in(tmp_path / "out.csv") == 20 and not (tmp_path / "out.mp4").exists()


def test_links_and_standard_output_are_written_through(run, tmp_path):
    (tmp_path / "link.csv").symlink_to("elsewhere/real.csv")
    assert run("a.png", "--out=link.csv")[0] == 0 and rows_in(tmp_path / "elsewhere/real.csv") == 1
    command = [sys.executable, "-m", "twoaspect_jax", "predict", "model", "a.png", "--aligned"]
    with (tmp_path / "printed").open("w") as file:
        subprocess.run([*command, "--out=/dev/stdout"], stdout=file, check=True)
    assert (tmp_path / "printed").read_text() == (tmp_path / "link.csv").read_text()


@pytest.mark.parametrize("name", ["a;=1+1;.png", "a\t=1+1\t.png", 'a";=1+1;".png'])
def test_a_name_stays_text_whatever_a_spreadsheet_splits_on(run, tmp_path, name):
    (tmp_path / "a.png").rename(name)
    run(name, "--out=out.csv")
    line = (tmp_path / "out.csv").read_text().splitlines()[1]
    assert next(csv.reader([line]))[0] == name
    assert [len(next(csv.reader([line], delimiter=other))) for other in ";\t"] == [1, 1]
    assert line.endswith('"')  # or LibreOffice drops the quotes
