"""What a study needs of `predict`: summaries, fewer frames, tables, whole folders and pictures."""

import dataclasses
import shutil
import signal
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pandas as pd
import pytest
from footage import numbers, read_video, write_video
from PIL import Image
from support import TESTS, random_faces, tiny_model

import twoaspect_jax
from twoaspect_jax import Face, UserError
from twoaspect_jax.data.images import read_image
from twoaspect_jax.inference import pipeline, summary
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.reports.overlay import draw_overlay
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.weights.saved import write_model_folder


@pytest.fixture
def run(cli, model_folder, tmp_path, monkeypatch):
    """In a folder that holds study/, with three videos of crops."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study/day 2").mkdir(parents=True)
    for seed, name in enumerate(["a.mp4", "b.mp4", "day 2/a.mp4"]):
        write_video(tmp_path / "study" / name, random_faces(6, seed))
    return lambda *arguments: cli("predict", model_folder, *arguments, "--aligned")


@pytest.fixture(scope="module")
def person(real_faces):
    photo = read_image(real_faces / "photos/london_002_smiling.jpg")[0]
    return cv2.resize(photo, (192, 192), interpolation=cv2.INTER_AREA)


def test_a_summary_by_hand():
    labels = twoaspect_jax.LabelSet(("None", "Glad"), ("AU1",), valence_arousal=True)
    columns = "source frame time face valence expression p_none AU1"
    rows = [
        ("a", 0, 0.0, 0, 0.1, "None", 0.9, 0.2),
        ("a", 1, 0.5, 0, 0.3, "Glad", 0.2, 0.35),
        ("a", 1, 0.5, 1, -1, "Glad", 0.1, 0.9),
        ("a", 2, 0.6, *[None] * 5),
        ("a", 3, 2.0, 0, 0.5, "Glad", 0.1, 0.4),
        ("empty", 0, 0.0, *[None] * 5),
    ]
    table = pd.DataFrame(rows, columns=columns.split()).assign(arousal=np.nan, p_glad=np.nan)
    found = summary.summarise(table, labels, {"AU1": 0.3}, aligned=False)
    wanted = {
        "face": [0, 1, np.nan],
        "frames": [3, 1, 0],
        "seconds_seen": [2.0, 0.1, 0],
        "last_seen": [2.0, 0.5, np.nan],
        "valence_mean": [0.3, -1, np.nan],
        "valence_sd": [0.2, np.nan, np.nan],
        "arousal_mean": [np.nan] * 3,
        "share_none": [1 / 3, 0, np.nan],
        "AU1_share": [2 / 3, 1, np.nan],
    }
    assert list(found["source"]) == ["a", "a", "empty"]
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, err_msg=name)


def test_python_gives_the_commands_table_and_summary(run, aligned, monkeypatch):
    monkeypatch.setattr(summary, "CHUNK_ROWS", 4)
    Path("study/crops").mkdir()
    for index, face in enumerate(random_faces(3)):
        Image.fromarray(face).save(f"study/crops/{index}.png")
    assert [run("study", "--out=t.csv", "--summary=s.csv")[0] for _ in "12"] == [0, 0]
    table = aligned.table("study")
    pd.testing.assert_frame_equal(table, pd.read_csv("t.csv"), check_dtype=False)
    written = pd.read_csv("s.csv")
    pd.testing.assert_frame_equal(aligned.summary(table), written, check_dtype=False, atol=1e-6)
    assert list(written["frames"]) == [3, 6, 6, 6] and written["source"][0] == "study/crops"
    assert "would be lost" in run("study", "--out=u.csv", "--summary=t.csv")[2]

    Path("study/damaged.mp4").write_text("no video")
    with pytest.raises(UserError, match="damaged") as caught:
        aligned.table("study")
    assert len(caught.value.table) == len(table)


def test_without_smoothing_each_frame_is_a_photo(run, aligned):
    run("study/a.mp4", "--out=t.csv", "--no-smoothing")
    wanted = numbers(map(aligned.predict_image, random_faces(6)))[:, 0]
    np.testing.assert_allclose(pd.read_csv("t.csv")["valence"], wanted, atol=1e-5)


def test_fewer_frames_keep_their_numbers_and_smoothing_keeps_its_pace(run, aligned):
    video = write_video("steps.mp4", [random_faces(6)[(n + 5) // 6] for n in range(31)])
    run(video, "--out=t.csv", "--fps=5", "--overlay=o.mp4")
    table = pd.read_csv("t.csv")
    assert list(table["frame"]) == [0, 6, 12, 18, 24, 30]
    np.testing.assert_allclose(table["AU1"], aligned.table(video)["AU1"][::6], atol=1e-4)
    assert [p.time for p in read_video(Path("o.mp4"))[0]] == pytest.approx(table["time"])
    with pytest.raises(UserError, match="above 0"):
        aligned.predict(video, fps=0)


def test_a_tracked_face_opens_with_its_own_first_frame(model_folder, aligned, detector, person):
    model = twoaspect_jax.load(model_folder, detector=detector)
    still = numbers([model.predict_image(person)] * 4)
    np.testing.assert_allclose(numbers(model.predict_frames([person] * 4)), still, atol=1e-5)
    ramp = numbers(aligned.predict_frames([model.crop_faces(person)[0]] * 4))
    assert np.abs(ramp - still).max() > 0.01


def test_a_run_that_finds_no_face_says_so(predict, real_faces, detector):
    status, _, errors = predict(real_faces / "photos/coffee.png", "--detector", detector)
    assert status == 0 and "No face was found in" in errors and "coffee.png" in errors


def test_a_model_of_drawn_faces_refuses_others(cli, data, real_faces, tmp_path):
    write_model_folder(dataclasses.replace(tiny_model(), drawn=True), tmp_path / "model")
    drawn = shutil.copytree(data / "cropped_aligned/validation-0", tmp_path / "copy")
    real = real_faces / "london/cropped_aligned/001_03"

    def predict(*arguments):
        return cli("predict", tmp_path / "model", *arguments, "--out", tmp_path / "out.csv")

    for flags in ([], ["--aligned"]):
        status, _, errors = predict(real, *flags)
        assert status == 1 and "emotieff-b0" in errors and not (tmp_path / "out.csv").exists()
    assert predict(drawn, "--aligned")[0] == predict(real, "--aligned", "--force")[0] == 0
    with pytest.raises(UserError, match="only drawn faces"):
        twoaspect_jax.load(tmp_path / "model", aligned=True).stream()


def test_a_first_releases_demo_is_known_for_one(workdir, tmp_path):
    old = shutil.copytree(TESTS / "formats/1/workdir", tmp_path / "old")
    assert not load_model(old).drawn and not load_model(workdir).drawn
    record = pd.read_json(old / "run.json", typ="series")
    record["config"] |= {"data.root": "", "model.weights": "default"}
    record.to_json(old / "run.json")
    assert load_model(old).drawn


def test_each_video_of_a_folder_gets_its_drawings(run):
    shutil.copy("study/a.mp4", "study/a.mov")
    for _ in range(2):  # the second run finds the first one's drawings among its inputs
        assert run("study", "--out=t.csv", "--overlay=study/seen", "--plot=plots")[0] == 0
    names = ["a.mov", "a.mp4", "b", "day 2/a"]
    assert sorted(Path("study/seen").rglob("*.*")) == [
        Path(f"study/seen/{name}-overlay.mp4") for name in names
    ]
    assert sorted(Path("plots").rglob("*.*")) == [Path(f"plots/{n}-timeline.png") for n in names]
    overlay = Path("study/seen/b-overlay.mp4")
    overlay.with_suffix(".partial.mp4").write_bytes(
        overlay.read_bytes()[:2000]
    )  # as a kill leaves it
    assert run("study", "--out=t.csv", "--overlay=study/seen")[0] == 0
    assert "name a folder" in run("study", "--out=t.csv", "--overlay=one.mp4")[2]


@pytest.mark.parametrize(
    ("change", "again"),
    [("nothing", 1), ("video", 2), ("table", 3), ("option", 3), ("damage", 1)],
)
def test_a_stopped_batch_goes_on_where_it_was(run, monkeypatch, change, again):
    command, observe, seen = ["study", "--out=t.csv", "--summary=s.csv"], pipeline.observe, []
    if change == "damage":
        Path("study/0.mp4").write_text("no video")

    def watched(picture, watcher):
        seen.append(picture.source)
        if len(seen) == 15:
            signal.raise_signal(signal.SIGTERM)
        return observe(picture, watcher)

    monkeypatch.setattr(pipeline, "observe", watched)
    status, _, errors = run(*command)
    assert status == 130 and "goes on" in errors and not Path("s.csv").exists()
    if change == "video":
        write_video("study/b.mp4", random_faces(5, 9))
    if change == "table":
        Path("t.partial.csv").write_bytes(Path("t.partial.csv").read_bytes().replace(b"0.", b"1."))
    command += ["--no-smoothing"] * (change == "option")
    status, _, errors = run(*command)
    assert len(set(seen[15:])) == again
    assert (status, "0.mp4 is damaged" in errors) == (change == "damage",) * 2
    run(*command, "--out=whole.csv", "--summary=all.csv")
    assert Path("t.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert Path("s.csv").read_bytes() == Path("all.csv").read_bytes()
    assert not [path for path in Path().iterdir() if "partial" in path.name]


@pytest.mark.parametrize(("codec", "overlay"), [("pcm_s16le", "o.mp4"), ("mp3", "o.mkv")])
def test_an_overlay_keeps_the_sound_in_time(run, codec, overlay):
    """The sound starts half a second late, and has a beep from 1.0 s on."""
    with av.open("talk.mkv", "w") as container:
        video = container.add_stream("mpeg4", 10, width=112, height=112)
        audio = container.add_stream(codec, 44_100, layout="mono")
        for face in random_faces(20):
            container.mux(video.encode(av.VideoFrame.from_ndarray(face, "rgb24")))
        times = np.arange(22_050, 88_200)
        wave = (20_000 * np.sin(times / 10) * (times >= 44_100)).astype(np.int16)
        sound = av.AudioFrame.from_ndarray(wave[None], "s16", "mono")
        sound.sample_rate, sound.pts, sound.time_base = 44_100, 22_050, Fraction(1, 44_100)
        container.mux([*audio.encode(sound), *audio.encode(), *video.encode()])
    assert run("talk.mkv", "--out=t.csv", f"--overlay={overlay}")[0] == 0
    with av.open(overlay) as container:
        loud = [f.time for f in container.decode(audio=0) if np.abs(f.to_ndarray()).max() > 0.2]
    assert (loud[0], loud[-1]) == pytest.approx((1.0, 2.0), abs=0.06)


@pytest.mark.parametrize("side", [1, 2, 5])
def test_no_panel_covers_a_face(side):
    cell, aus = 480 // side, dict.fromkeys(CHALLENGE.action_units, 0.5)
    corners = [(x, y) for x in range(0, 480, cell) for y in range(0, 480, cell)]
    faces = tuple(
        Face(id, (x + 4, y + 4, cell - 8, cell - 8), 0.1, 0.2, "Fear", {"Fear": 1}, aus, ())
        for id, (x, y) in enumerate(corners)
    )
    drawn = draw_overlay(np.full((480, 480, 3), 99, np.uint8), faces, {"Fear": "#ff0000"})
    for x, y in corners:
        assert (drawn[y + 12 : y + cell - 12, x + 12 : x + cell - 12] == 99).all()
    assert (drawn[:, 480:, 0] > 200).any()  # the cards


def test_a_plot_shows_the_face(predict, person, detector, tmp_path):
    video = write_video(tmp_path / "v.mp4", [0 * person, person, person])
    assert predict(video, "--detector", detector, "--plot", tmp_path / "p.png")[0] == 0
    plot = read_image(tmp_path / "p.png")[0]
    predict(tmp_path / "p.png", "--detector", detector)
    (box,) = pd.read_csv(tmp_path / "out.csv")[["x", "width"]].to_numpy()
    assert box.sum() < plot.shape[1] / 7
