import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from support import GOOD_ROW, make_rows, random_labels, write_lines

from twoaspect_jax.scoring.metrics import full_score, score
from twoaspect_jax.scoring.submissions import write_submission
from twoaspect_jax.scoring.thresholds import Thresholds, decide


def ccc(x, y):
    return 2 * np.cov(x, y, bias=True)[0, 1] / (x.var() + y.var() + (x.mean() - y.mean()) ** 2)


@given(count=st.integers(20, 200), seed=st.integers(0, 999), missing=st.sampled_from([0, 0.3]))
def test_scores_equal_scikit_learns_and_a_numpy_ccc(count, seed, missing):
    labels, guesses = random_labels(count, seed, missing), random_labels(count, seed + 1)
    videos = np.arange(count) % 2
    va, expression, au = (~np.isnan(labels[:, column]) for column in (0, 2, 3))
    classes = f1_score(
        labels[expression, 2],
        guesses[expression, 2],
        labels=range(8),
        average=None,
        zero_division=0,
    )
    aus = f1_score(labels[au, 3:], guesses[au, 3:], average=None, zero_division=0)
    valence, arousal = (ccc(labels[va, i], guesses[va, i]) for i in (0, 1))
    wanted = {
        "score": (valence + arousal) / 2 + classes.mean() + aus.mean(),
        "ccc_valence": valence,
        "ccc_arousal": arousal,
        "f1_expression": classes.mean(),
        "f1_au": aus.mean(),
    }
    found, complete = full_score(labels, guesses, videos), va & expression & au
    assert score(labels, guesses) == pytest.approx(wanted) == {name: found[name] for name in wanted}
    assert list(found["f1_by_expression"].values()) == pytest.approx(classes)
    assert list(found["f1_by_au"].values()) == pytest.approx(aus)
    assert found["accuracy_expression"] == pytest.approx((labels == guesses)[expression, 2].mean())
    assert found["complete_rows_only"] == score(labels[complete], guesses[complete])
    by_video = [ccc(labels[va & (videos == v), 0], guesses[va & (videos == v), 0]) for v in (0, 1)]
    assert found["per_video_ccc"]["valence"] == pytest.approx(np.mean(by_video))


def test_a_task_without_labels_is_null_and_adds_nothing():
    guesses = random_labels(100)
    labels = guesses.copy()
    labels[:, :2] = labels[:, 3:] = np.nan
    found = full_score(labels, guesses, np.arange(100) // 10)
    assert (found["score"], found["ccc_valence"], found["f1_au"]) == (1, None, None)
    json.dumps(found, allow_nan=False)


def test_the_interval_resamples_videos_not_rows():
    labels = np.tile(random_labels(200), (2, 1))
    guesses = np.vstack([labels[:200], random_labels(200, seed=5)])  # one video right, one wrong
    bounds = full_score(labels, guesses, np.arange(400) // 200)["interval_95"]["score"]
    assert bounds == pytest.approx([score(labels[200:], guesses[200:])["score"], 3])


def test_perfect_predictions_have_no_spread_though_resamples_lack_classes():
    labels, videos = random_labels(160), np.arange(160) // 20
    labels[:, 2], labels[:, 3], labels[:, 0] = videos, videos == 0, videos == 1
    bounds = full_score(labels, labels, videos)["interval_95"]
    assert bounds.pop("score") == pytest.approx([3, 3])
    assert list(bounds.values()) == [pytest.approx([1, 1])] * 4


def test_untrained_outputs_are_null_and_earn_nothing():
    labels = random_labels(100)
    guesses = labels.copy()
    guesses[:, 1:3] = guesses[:, 6:] = np.nan
    found = full_score(labels, guesses, np.arange(100) // 10)
    assert found["ccc_arousal"] is found["f1_expression"] is found["f1_by_au"]["AU6"] is None
    assert (found["ccc_valence"], found["f1_au"], found["score"]) == pytest.approx((1, 0.25, 0.75))
    json.dumps(found, allow_nan=False)


def test_thresholds_are_never_tuned_on_the_rows_that_they_judge():
    rng, labels = np.random.default_rng(0), random_labels(500)
    rows = make_rows([f"v{i // 50}" for i in range(500)], range(500), labels)
    outputs = np.zeros((500, 22))
    outputs[:, 10:] = 0.2 * labels[:, 3:] + rng.uniform(0.01, 0.19, (500, 12))
    tuned = Thresholds.tune(rows, outputs)
    assert tuned.au == [0.2] * 12 == tuned.for_videos(np.array(["unseen"]))[0].tolist()
    np.testing.assert_array_equal(
        decide(outputs, tuned.for_videos(rows.videos), rows.label_set)[:, 3:], labels[:, 3:]
    )

    outputs[:, 10:] = rng.random((500, 12))
    before = Thresholds.tune(rows, outputs).for_videos(rows.videos)
    rows.labels[:50, 3:] = outputs[:50, 10:] > 0.7
    after = Thresholds.tune(rows, outputs).for_videos(rows.videos)
    assert (before[:50] == after[:50]).all() and (before[50:] != after[50:]).any()


@pytest.fixture
def files(tmp_path):
    rows = make_rows([f"v{i // 10}" for i in range(40)], range(40), random_labels(40, missing=0.2))
    repeated, guesses = np.array([*range(40), 3, 3]), random_labels(40, seed=1)
    write_submission(tmp_path / "labels.txt", rows.images[repeated], rows.labels[repeated])
    write_submission(tmp_path / "guesses.txt", rows.images[::-1], guesses[::-1])
    return (
        tmp_path / "labels.txt",
        tmp_path / "guesses.txt",
        score(rows.labels[repeated], guesses[repeated]),
    )


def test_score_matches_rows_by_image_and_counts_repeats(files, cli):
    labels, guesses, wanted = files
    found = json.loads(cli("score", labels, guesses, "--json")[1])
    assert found["rows"] == 42 and {name: found[name] for name in wanted} == pytest.approx(wanted)
    assert f"{wanted['score']:.3f}" in cli("score", labels, guesses)[1]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([GOOD_ROW.replace("v/1", "v/2")], "labels.txt, line 2: v/1.jpg has no row"),
        ([GOOD_ROW, GOOD_ROW.replace(",7,", ",6,")], "lines 2 and 3: different predictions"),
        ([GOOD_ROW.replace("0.5", "-5")], "line 2: valence is marked as missing"),
    ],
)
def test_score_refuses_what_is_absent_or_ambiguous(tmp_path, cli, lines, message):
    labels = write_lines(tmp_path / "labels.txt", GOOD_ROW)
    status, out, errors = cli("score", labels, write_lines(tmp_path / "guesses.txt", *lines))
    assert (status, out) == (1, "") and message in errors


def test_help_and_score_load_no_jax(files):
    program = f"""
import contextlib, sys
from twoaspect_jax import commands, main
for run in commands.main, main.main:
    with contextlib.suppress(SystemExit):
        run(["--help"])
commands.main(["score", {str(files[0])!r}, {str(files[1])!r}])
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_reader_that_stops_early_is_no_error(files):
    reader, writer = os.pipe()
    os.close(reader)
    program = "from twoaspect_jax.commands import main; main()"
    run = subprocess.run(
        [sys.executable, "-c", program, "score", *files[:2]], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")
