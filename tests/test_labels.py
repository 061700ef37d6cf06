"""Label sets other than the challenge's: their files, scores, models and outputs."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest
from support import optional, random_faces, tiny_config, tiny_model

import twoaspect_jax
from twoaspect_jax import LabelSet, UserError
from twoaspect_jax.data.annotations import format_header, format_row, read_rows
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.scoring.thresholds import translate
from twoaspect_jax.training.loop import train_and_evaluate
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.weights.saved import write_model_folder

TWO = LabelSet(("Calm", "Very tense"))
MIXED = LabelSet(("happiness", "Pain <b>", "Neutral"), ("AU12", "AU9", "AU01"))
VALIDATION = "validation_set_annotations.txt"


def declare(folder, label_set, **files):
    (folder / "label_set.json").write_text(json.dumps(dataclasses.asdict(label_set)))
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def with_labels(data, label_set):
    """Rewrites a challenge folder with random labels of another set."""
    rng = np.random.default_rng(0)
    for path in data.glob("*.txt"):
        lines = [format_header(label_set)]
        for image in read_rows(path, label_set=CHALLENGE).images:
            highs = {"va": 2, "expression": len(label_set.expressions), "au": 2}
            labels = rng.integers([highs[task] for task in label_set.label_tasks.values()])
            lines.append(",".join(format_row(image, labels.astype(float), label_set)))
        path.write_text("\n".join(lines))
    return declare(data, label_set)


def test_a_perfect_two_class_model_scores_one(tmp_path, cli):
    truth, guesses = "image,expression\nv/1.jpg,0\nv/2.jpg,1", "v/2.jpg;very\xa0TENSE\nv/1.jpg;calm"
    declare(tmp_path, TWO, truth=truth, guesses=guesses)
    scores = json.loads(cli("score", tmp_path / "truth", tmp_path / "guesses", "--json")[1])
    assert scores["score"] == scores["f1_expression"] == 1
    assert scores["f1_by_expression"] == {"Calm": 1, "Very tense": 1} and scores["f1_by_au"] == {}
    assert scores["ccc_valence"] is scores["f1_au"] is scores["per_video_ccc"]["arousal"] is None
    assert "Very tense" in cli("score", tmp_path / "truth", tmp_path / "guesses")[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v/1.jpg,Bored,0,1,0", r"line 1: expression is 'Bored'.*0 to 2, a name \(happiness"),
        ("v/1.jpg,-5,-5,4" + ",0" * 12, "16 fields; a row has 5: .* as label_set.json declares"),
        ("image,expression,AU1,AU9,AU12\nv/1.jpg,0,0,0,0", "line 1: .* in this order"),
    ],
)
def test_rows_that_do_not_fit_the_declared_labels(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_rows(declare(tmp_path, MIXED, rows=text) / "rows")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"expressions": ["A", "B",]}', "not JSON"),
        ('{"expression": ["A", "B"]}', "no keys but expressions, action_units"),
        ('{"expressions": ["A", "B"], "expressions": ["B", "A"]}', "given twice"),
        ('{"expressions": "A, B"}', "list of names"),
        ('{"expressions": ["A"]}', "two or more"),
        ('{"expressions": ["A b", "a_B"]}', "Two columns"),
        ('{"expressions": ["1", "2"]}', "use names"),
        ('{"expressions": ["=1+1", "B"]}', "begin a name with a letter"),
        ('{"expressions": ["a;=1", "B"]}', "leave out"),
        ('{"action_units": [1, 2]}', '"AU12"'),
        ('{"action_units": ["time"]}', "Two columns"),
        ('{"valence_arousal": "no"}', "true or false"),
        ("{}", "no label"),
    ],
)
def test_a_bad_declaration_is_named(tmp_path, text, message):
    (tmp_path / "label_set.json").write_text(text)
    with pytest.raises(UserError, match=rf"label_set\.json.*{message}"):
        read_rows(tmp_path / "rows")


def test_predictions_are_matched_to_other_labels_by_name():
    predictions = np.array([[0, 1, 1, 0], [1, 0, 1, 1], [2, 0, 0, 1]], float)
    target = LabelSet(("Neutral", "Happiness"), ("AU1", "AU2", "AU12"), valence_arousal=True)
    nan = np.nan
    wanted = [[nan, nan, 1, 0, nan, 1], [nan, nan, 2, 1, nan, 0], [nan, nan, 0, 1, nan, 0]]
    np.testing.assert_array_equal(translate(predictions, MIXED, target), wanted)
    assert np.isnan(translate(predictions, MIXED, TWO)).all()


@pytest.fixture(scope="module")
def mixed_run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    with_labels(shutil.copytree(data, folder / "data"), MIXED)
    changes = {"train__epochs": 1, "eval__tune_thresholds": True, "data__balance": 0.5}
    train_and_evaluate(tiny_config(folder / "data", **changes), folder / "run")
    return folder / "run"


@pytest.mark.slow
def test_every_command_follows_the_labels(mixed_run, tmp_path, cli):
    data, model = mixed_run.with_name("data"), tmp_path / "model"
    assert json.loads(cli("check", data, "--json")[1])["splits"]["training"]["Pain <b>"] > 0
    assert cli("export", mixed_run, "--out", model)[0] == 0
    assert twoaspect_jax.load(model, aligned=True).label_set == MIXED
    card = (model / "README.md").read_text()
    assert r"happiness, Pain \<b\>, Neutral" in card and "valence" not in card.lower()

    summary = json.loads((mixed_run / "summary.json").read_text())
    evaluated = json.loads(cli("evaluate", model, "--data", data, "--json")[1])
    cli("submit", model, "--list", data / VALIDATION, "--images", data, "--out", tmp_path / "s")
    scored = json.loads(cli("score", data / VALIDATION, tmp_path / "s", "--json")[1])
    assert list(summary["f1_by_au"]) == ["AU12", "AU9", "AU01"]
    assert evaluated["score"] == scored["score"] == pytest.approx(summary["score"])

    table, plot = tmp_path / "t.csv", tmp_path / "p.svg"
    outputs = ["--out", table, "--plot", plot, "--overlay", tmp_path / "o.mp4"]
    for _ in range(2):  # it knows its own files
        crops = data / "cropped_aligned/validation-0"
        assert cli("predict", model, crops, "--aligned", *outputs)[0] == 0
    header, row, *_ = csv.reader(table.read_text().splitlines())
    assert ",".join(header[8:-12]) == "expression,p_happiness,p_pain_<b>,p_neutral,AU12,AU9,AU01"
    assert row[8] == MIXED.expressions[np.argmax(np.array(row[9:12], float))]
    assert "AU9" in plot.read_text() and "Valence" not in plot.read_text()

    assert cli("report", mixed_run, "--out", tmp_path / "r.html")[0] == 0
    assert "<th>AU9</th>" in (tmp_path / "r.html").read_text()


@pytest.mark.slow
def test_models_and_data_with_different_labels(mixed_run, model_folder, data, own_data, cli):
    _, out, errors = cli("evaluate", mixed_run, "--data", data, "--json")
    scores = json.loads(out)
    assert scores["f1_by_au"]["AU1"] is not None and scores["f1_by_au"]["AU2"] is None
    assert scores["f1_by_expression"]["Anger"] == 0 and "no output for these" in errors
    assert "cannot be averaged" in cli("evaluate", mixed_run, model_folder, "--data", data)[2]
    assert "No label in" in cli("evaluate", mixed_run, "--data", with_labels(own_data, TWO))[2]


@pytest.mark.slow
def test_renamed_labels_do_not_resume(mixed_run, tmp_path):
    copy = shutil.copytree(mixed_run.parent, tmp_path / "copy")
    renamed = dataclasses.replace(MIXED, expressions=("Happiness", "pain <b>", "neutral"))
    changes = {"train__epochs": 2, "eval__tune_thresholds": True, "data__balance": 0.5}
    with pytest.raises(UserError, match="rows or labels"):
        train_and_evaluate(tiny_config(declare(copy / "data", renamed), **changes), copy / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label_set", "settings"),
    [
        (LabelSet(valence_arousal=True), {"model__interaction": "smm"}),
        (LabelSet(action_units=("Smile",)), {"model__time_aware": True, "data__balance": 1.0}),
    ],
)
def test_one_task_alone(own_data, tmp_path, cli, label_set, settings):
    run, settings = tmp_path / "run", settings | {"train__epochs": 1, "eval__tune_thresholds": True}
    summary = train_and_evaluate(tiny_config(with_labels(own_data, label_set), **settings), run)
    assert summary["f1_expression"] is summary["accuracy_expression"] is None
    assert cli("report", run, "--out", tmp_path / "r.html")[0] == 0
    crops, out = own_data / "cropped_aligned/validation-0", f"--out={tmp_path}/t.csv"
    assert cli("predict", run, crops, "--aligned", out, f"--plot={tmp_path}/p.png")[0] == 0
    header = (tmp_path / "t.csv").read_text().splitlines()[0]
    assert tuple(header.split(",")[8:-12]) == label_set.label_names


@pytest.mark.slow
def test_onnx_follows_the_labels(mixed_run, tmp_path, cli):
    optional("jax2onnx")
    assert cli("export", mixed_run, "--out", tmp_path, "--onnx")[0] == 0
    session = optional("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["outputs"])
    inputs = {"faces": random_faces(1), "state": np.zeros((1, 6), np.float32)}
    inputs |= {"gaps": np.ones(1, np.float32), "starts": np.ones(1, bool)}
    (found,), _ = session.run(None, inputs)
    (face,) = twoaspect_jax.load(tmp_path, aligned=True).stream().push(random_faces(1)[0]).faces
    assert found[names.index("AU9")] == pytest.approx(face.aus["AU9"], abs=1e-3)
    assert found[names.index("p_neutral")] == pytest.approx(face.expressions["Neutral"], abs=1e-3)


@pytest.mark.parametrize("interaction", ["double", "smm"])
def test_fine_tuning_keeps_the_outputs_whose_names_match(tmp_path, interaction):
    def smoothed(model):
        predictor = Predictor([model])
        logits = predictor.logits(random_faces(4))
        return predictor.smooth(logits, np.full(4, 2), np.arange(4) == 0)[:, 0]

    def relabelled(model, label_set, name):
        write_model_folder(model, tmp_path / name)
        return initial_model(tiny_config("", model__weights=str(tmp_path / name)), label_set)

    original = tiny_model(interaction=interaction, time_aware=True)
    mixed = relabelled(original, MIXED, "original")
    before, after = smoothed(original), smoothed(mixed)
    np.testing.assert_allclose(after[:, [0, 2, 3, 5]], before[:, [6, 2, 16, 10]], atol=1e-5)
    assert mixed.trained == ("AU12", "AU01")  # the expression has a new class

    fewer = relabelled(mixed, LabelSet(action_units=("AU1",)), "mixed")
    np.testing.assert_allclose(smoothed(fewer)[:, 0], before[:, 10], atol=1e-5)
    assert load_model(tmp_path / "mixed").spec == mixed.spec and fewer.trained == ("AU1",)
