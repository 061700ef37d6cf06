"""`twoaspect import`: from folders of classes, and from a sheet of labels."""

import datetime
import shutil
from pathlib import Path

import cv2
import numpy as np
import openpyxl
import pandas as pd
import pytest
from footage import write_video
from support import HEADLESS, random_faces

from twoaspect_jax import UserError
from twoaspect_jax.data.folder import open_split
from twoaspect_jax.data.images import read_image
from twoaspect_jax.importing.labelled import class_names
from twoaspect_jax.importing.sheet_labels import read_sheet_labels
from twoaspect_jax.importing.splitting import choose_validation


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def people(real_faces):
    photos = (read_image(real_faces / f"photos/london_00{n}_neutral.jpg")[0] for n in (1, 2, 3, 4))
    return [cv2.resize(photo, (160, 160), interpolation=cv2.INTER_AREA) for photo in photos]


@pytest.fixture
def classes(real_faces):
    for number, photo in enumerate(sorted((real_faces / "photos").glob("london*"))):
        folder = Path("photos", "At rest" if "neutral" in photo.name else "Très gai")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / f"=IMG {3 * number % 8}, copy.JPG")
    return Path("photos")


def imported():
    """Each face's source, frame and split, with its labels as training reads them."""
    parts = []
    for split in ("training", "validation"):
        rows = open_split(Path("data"), split).rows
        parts.append(pd.DataFrame(rows.labels, rows.images, rows.label_set.label_names))
    return pd.read_csv("data/sources.csv").join(pd.concat(parts), on="image")


def test_class_folders_are_split_by_person_and_the_rest_is_named(
    cli, classes, people, real_faces, detector
):
    shutil.copy(real_faces / "photos/coffee.png", classes / "At rest")
    shutil.copy(real_faces / "photos/astronaut.png", classes)
    cv2.imwrite("photos/At rest/pair.png", np.hstack(people[:2])[..., ::-1])
    Path("photos/At rest/cut.jpg").write_bytes(b"")
    status, report, _ = cli("import", classes, "--out=data", "--detector", detector)
    faces, left_out = imported(), pd.read_csv("data/left_out.csv")
    assert status == 0 and len(faces) == 8
    assert open_split(Path("data"), "training").rows.label_set.expressions == (
        "At rest",
        "Très gai",
    )
    assert list(faces["expression"]) == [source.count("gai") for source in faces["source"]]
    number = faces["source"].str.extract(r"IMG (\d)")[0].astype(int) * 3 % 8  # 3 * 3 % 8 == 1
    assert (faces.groupby(number // 2)["split"].nunique() == 1).all()
    assert (faces["split"] == "validation").sum() == 2
    reasons = dict(zip(left_out["source"].str.rpartition("/")[2], left_out["reason"], strict=True))
    assert {name: reason.split()[0] for name, reason in reasons.items()} == {
        "astronaut.png": "in",
        "coffee.png": "no",
        "cut.jpg": "cannot",
        "pair.png": "several",
    }
    assert all(name in report for name in reasons)
    assert "not empty" in cli("import", classes, "--out=data")[2]
    assert "inside the input" in cli("import", classes, "--out=photos/data")[2]


@pytest.mark.slow
def test_three_commands_lead_from_photos_to_their_classes(cli, classes, detector):
    cli("import", classes, "--out=data", "--detector", detector)
    shrunk = {"model__backbone": "tiny", "model__image_size": 32, "train__epoch_scale": 40.0}
    flags = [f"--config.{k.replace('__', '.')}={v}" for k, v in (shrunk | HEADLESS).items()]
    assert cli("train", "--config=small", "--config.data.root=data", *flags)[0] == 0
    cli("predict", "runs/small", classes, "--out=o.csv", "--detector", detector)
    table = pd.read_csv("o.csv")
    assert set(table["expression"]) <= {"At rest", "Très gai"} and table["p_très_gai"].count() == 8


def test_spans_frames_and_tasks_meet_in_one_row(cli):
    for seed, name in enumerate(("a.mp4", "b.mp4")):
        write_video(name, random_faces(30, seed), [n / 10 for n in range(30)])
    Path("labels.csv").write_text(
        "video,start,end,frame,label,valence,AU12,person\n"
        "a,0,1,,calm,,,P1\n"
        "a,0:01,0:02,,Tense,,,P1\n"
        "a,0.5,1.5,,,0.5,,P1\n"
        "a,,,25,,,1,P1\n"
        "a,9,10,,calm,,,P1\n"
        "B.MP4,0,1,,Calm,,,P2\n"
        "b,0.5,1.5,,Tense,,,P2\n"
        "c,0,1,,calm,,,P3\n"
    )
    assert (
        cli(
            "import", "a.mp4", "b.mp4", "--labels=labels.csv", "--out=data", "--fps=2", "--aligned"
        )[0]
        == 0
    )
    faces, nan = imported(), np.nan
    np.testing.assert_array_equal(
        faces[["frame", "expression", "valence", "AU12"]],
        [
            *([0, 0, nan, nan], [5, 0, 0.5, nan], [10, 1, 0.5, nan], [15, 1, nan, nan]),
            *([25, nan, nan, 1], [0, 0, nan, nan], [10, 1, nan, nan]),
        ],
    )
    assert faces["image"][1].endswith("/00015.jpg")  # half a second
    assert sorted(pd.read_csv("data/left_out.csv")["reason"]) == [
        "not among the inputs",
        "rows that disagree",
        "the file has no frame there",
    ]


def test_it_never_guesses_between_two_faces(cli, people, detector):
    first, second, third, _ = people
    blank = np.full_like(first, 225)
    scenes = [(first, blank), (first, blank), (first, second), (blank, second), (first, blank)]
    write_video("talk.mp4", [np.hstack(scene) for scene in scenes], [0, 1, 2, 3, 4])
    write_video("other.mp4", [third] * 2, [0, 1])
    Path("labels.csv").write_text(
        "file,start,end,valence,face\ntalk,0,2,0.1\ntalk,2,5,0.2\ntalk,2,4,0.3,right\nother,0,2,0\n"
    )
    command = "import", "talk.mp4", "other.mp4", "--labels=labels.csv", "--detector", detector
    assert cli(*command, "--out=data")[0] == 0
    faces = imported().query("source == 'talk.mp4'")
    assert faces[["frame", "valence"]].to_numpy().tolist() == [[0, 0.1], [1, 0.1], [2, 0.3]]
    assert faces["image"].str[:5].nunique() == 2 and faces["split"].nunique() == 1

    write_video("pair.mp4", [np.hstack(scenes[n]) for n in (2, 2, 3)])
    Path("labels.csv").write_text("frame,valence\n0,0\n1,0\n2,0\n")
    assert "No labelled face is left" in cli(command[0], "pair.mp4", *command[3:], "--out=none")[2]
    Path("labels.csv").write_text("file,valence\ntalk,0.1\n")
    assert "No labelled face is left" in cli(*command, "--out=none")[2]
    Path("labels.csv").write_text("file,valence\nother,0.1\n")
    assert "none can be held out" in cli(*command, "--out=none")[2]
    assert sorted(path.name for path in Path().iterdir() if path.is_dir()) == ["data"]


def spans_of(sheet):
    Path("café 1.mp4").touch()
    labelled = read_sheet_labels(Path(sheet), [Path("café 1.mp4")])
    (spans,) = labelled.spans.values()
    names = labelled.label_set.expressions
    return [(span.start, span.end, span.labels[0], names[int(span.labels[2])]) for span in spans]


WANTED = [(0, 90.5, -0.25, "None"), (90.5, 3600, 1, "Very glad")]


@pytest.mark.parametrize(
    "text",
    [
        "file,start,end,valence,label\ncafé 1.mp4,0,90.5,-0.25,None\ncafé 1,90.5,3600,1,Very glad",
        "\ufeffsep=;\r\nMy study\r\n\r\nNr;Start (s);End (s);Valence;Emotion;\r\n"
        "1;0;90,5;-0,25;None;\r\n;;;;\r\n2;90,5;3,6E+03;1;Very  glad;\r\n",
        "LABEL\tvalence\tonset\toffset\tVideo\n"
        "None\t\u22120.25\t0:00\t1:30.5\tC:\\x\\CAFE\u0301 1.MP4\n"
        "Very glad\t1.0\t00:01:30,500\t1:00:00\t./café 1.mp4\n",
    ],
)
def test_a_sheet_as_people_save_it(text):
    Path("labels.csv").write_bytes(text.encode())
    assert spans_of("labels.csv") == WANTED


def test_excels_times_and_its_guess_at_minutes():
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    sheet = book.create_sheet()
    sheet.append(["start", "end", "valence", "label"])
    sheet.append([0, datetime.time(0, 1, 30, 500_000), -0.25, "None"])
    sheet.append([90.5, datetime.timedelta(hours=1), 1.0, "Very glad"])
    book.save("labels.xlsx")
    assert spans_of("labels.xlsx") == WANTED
    sheet["B2"], sheet["B2"].number_format = datetime.time(1, 30), "h:mm"
    book.save("labels.xlsx")
    with pytest.raises(UserError, match=r"line 2: end is '1\.5 hours'"):
        spans_of("labels.xlsx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.mp4,0,1,calm", "has no header"),
        ("start,end,valence\n0,1,7", "line 2: valence is '7'; use a number from -1 to 1"),
        ("start,end,valence\n0,1,0,5", "line 2 has more fields"),
        ('start,end,valence\n0,"1,290",0', "1,290 is unclear"),
        ("start,end,valence\n2,1,0", "ends before"),
        ("start,valence\n2,0", "it gives start; give start and end"),
        ("time,valence\n2,0\n3,1", "start and end"),
        ("file,time,valence\ncafé 1,2,0\ncafé 1,3,1", "start and end"),
        ("frame,valence\n1.000,0", "whole number"),
        ("frame,label,emotion\n1,a,b", "label, emotion each mean label"),
        ("frame,label\n1,calm", "one expression"),
    ],
)
def test_an_unclear_sheet_is_refused_with_the_cause(text, message):
    Path("labels.csv").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        spans_of("labels.csv")


def test_any_name_can_be_a_class():
    given = ["0", "-1", "+1", "sad, very", "Glad", "glad.", "_other", "=A1"]
    wanted = [
        "class 0",
        "class -1",
        "class plus 1",
        "sad very",
        "Glad",
        "Glad",
        "class _other",
        "A1",
    ]
    assert list(class_names(given).values()) == wanted
    with pytest.raises(UserError, match="too alike"):
        class_names(["a,b", "a;b"])


def test_validation_gets_its_share_of_each_class_and_training_keeps_every_class():
    counts = np.array([[1, 0, 0]] * 50 + [[0, 2, 0]] * 10 + [[0, 0, 5]])
    assert counts[choose_validation(counts, 0.2)].sum(axis=0).tolist() == [10, 4, 0]
