"""A model shows only what labels have trained, and never a number that is not finite."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from support import HEADLESS, TESTS, optional, random_faces, relabel, tiny_config, tiny_model

import twoaspect_jax
from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.labels import CHALLENGE, POSE_COLUMNS
from twoaspect_jax.scoring.thresholds import Thresholds
from twoaspect_jax.training.loop import train_and_evaluate
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.weights.saved import write_model_folder


@pytest.fixture(scope="module")
def expressions_run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expressions")
    labelled = relabel(shutil.copytree(data, folder / "data"), keep=["expression"])
    train_and_evaluate(tiny_config(labelled, **HEADLESS, train__epochs=1), folder / "run")
    return folder / "run"


def model_with(folder, **changes):
    write_model_folder(dataclasses.replace(tiny_model(), **changes), folder)
    return folder


def rows_of(data):
    return ["--list", data / "validation_set_annotations.txt", "--images", data]


@pytest.mark.slow
def test_the_rest_is_empty_in_every_result(expressions_run, data, cli, tmp_path):
    face = (
        twoaspect_jax.load(expressions_run, aligned=True).predict_image(random_faces(1)[0]).faces[0]
    )
    assert (face.valence, face.arousal, face.aus, face.active_aus) == (None, None, {}, ())
    assert face.expression and sum(face.expressions.values()) == pytest.approx(1)

    crops = data / "cropped_aligned" / "validation-0"
    outputs = ["--out", tmp_path / "t.csv", "--plot", tmp_path / "p.svg"]
    status, _, errors = cli("predict", expressions_run, crops, "--aligned", *outputs)
    names, values = (line.split(",") for line in (tmp_path / "t.csv").read_text().splitlines()[:2])
    empty = {name for name, value in zip(names, values, strict=True) if not value}
    assert status == 0 and empty - set(POSE_COLUMNS) == {
        "time",
        "valence",
        "arousal",
        *CHALLENGE.action_units,
    }
    assert "valence, arousal, AUs" in errors
    plot = (tmp_path / "p.svg").read_text()
    assert "Happiness" in plot and "Valence" not in plot and "AU12" not in plot

    scores = json.loads(cli("evaluate", expressions_run, "--data", data, "--json")[1])
    assert scores["ccc_valence"] is scores["f1_au"] is None
    assert scores["score"] == scores["f1_expression"]
    cli("report", expressions_run, "--data", data, "--out", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "trained them: valence, arousal, AUs" in page and "F1 per AU" not in page

    status, _, errors = cli("submit", expressions_run, *rows_of(data), "--out", tmp_path / "s.txt")
    assert status == 1 and "valence, arousal, AUs" in errors and not (tmp_path / "s.txt").exists()


@pytest.mark.slow
def test_an_export_advertises_and_gives_only_those(expressions_run, cli, tmp_path):
    optional("jax2onnx")
    cli("export", expressions_run, "--out", tmp_path, "--onnx")
    card = (tmp_path / "README.md").read_text().lower()
    assert "expression" in card and not any(
        word in card for word in ("valence", "action-units", "aus")
    )
    session = optional("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    timing = {"gaps": np.ones(1, np.float32), "starts": np.ones(1, bool)}
    state = np.zeros((1, 22), np.float32)
    outputs, _ = session.run(None, {"faces": random_faces(1), "state": state, **timing})
    assert list(np.flatnonzero(~np.isnan(outputs))) == list(range(2, 10))


@pytest.mark.parametrize("trained", [("expression",), ("arousal",), ("AU6", "AU12")])
def test_pictures_are_drawn_for_any_outputs(cli, data, tmp_path, trained):
    model, crops = (
        model_with(tmp_path / "m", trained=trained),
        data / "cropped_aligned/validation-0",
    )
    outputs = [
        f"--{flag}={tmp_path}/{flag}.{suffix}"
        for flag, suffix in (("out", "csv"), ("overlay", "mp4"), ("plot", "svg"))
    ]
    assert cli("predict", model, crops, "--aligned", *outputs)[0] == 0
    plot = (tmp_path / "plot.svg").read_text()
    signs = {
        "Valence": "valence",
        "Arousal": "arousal",
        "Anger": "expression",
        "AU4": "AU4",
        "AU6": "AU6",
        "AU12": "AU12",
    }
    assert {label for sign, label in signs.items() if f"<!-- {sign} -->" in plot} == set(trained)


@pytest.mark.slow
def test_fine_tuning_adds_to_what_a_model_knows_and_records_its_sizes(
    expressions_run, own_data, tmp_path
):
    relabel(own_data, keep=["valence", "AU12"])
    config = tiny_config(
        own_data, model__weights=str(expressions_run), model__regions=3, loss__va=0.0
    )
    for config.train.epochs in (1, 2):  # the same settings resume
        train_and_evaluate(config, tmp_path / "run")
    assert load_model(tmp_path / "run").trained == ("expression", "AU12")
    assert json.loads((tmp_path / "run/run.json").read_text())["config"]["model.regions"] == 12
    config.model.regions = 4
    with pytest.raises(UserError, match=r"model\.regions: 12 there, 4 now"):
        train_and_evaluate(config, tmp_path / "run")


def test_a_run_that_no_validation_label_could_score_is_refused(own_data, tmp_path):
    relabel(own_data, keep=["expression"], split="training")
    relabel(own_data, keep=["valence"], split="validation")
    with pytest.raises(UserError, match=r"no label that this run trains \(expression\)"):
        train_and_evaluate(tiny_config(own_data), tmp_path / "run")
    assert not (tmp_path / "run" / "run.json").exists()


def test_an_ensemble_takes_each_output_from_the_models_that_know_it():
    first = dataclasses.replace(tiny_model(0), trained=("valence", "expression"))
    second = dataclasses.replace(
        tiny_model(1),
        trained=("valence", *CHALLENGE.action_units),
        thresholds=Thresholds([0.25] * 12),
    )
    a, b, both = (
        (predictor := Predictor(members)).outputs(predictor.logits(random_faces(3)))
        for members in ([first], [second], [first, second])
    )
    wanted = np.column_stack([(a + b)[:, :2] / 2, a[:, 2:10], b[:, 10:]])
    np.testing.assert_allclose(both, wanted, atol=1e-6)
    assert predictor.untrained == ["arousal"] and list(predictor.thresholds) == [0.25] * 12


def test_format_1_learns_from_its_optimiser_what_was_trained():
    assert load_model(TESTS / "formats/1/workdir_from_brackets").trained == ("expression",)
    assert load_model(TESTS / "formats/1/model").trained == CHALLENGE.label_names


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_outputs_that_are_not_finite_stop_every_command(cli, data, tmp_path, value):
    weights = tiny_model().weights | {"classifiers/va/bias": np.full(2, value, np.float32)}
    model, out = model_with(tmp_path / "model", weights=weights), f"--out={tmp_path}/out"
    crop = next(data.glob("cropped_aligned/*/*"))
    for command, arguments in {
        "submit": [*rows_of(data), out],
        "evaluate": ["--data", data],
        "predict": [crop, "--aligned", out],
    }.items():
        status, printed, errors = cli(command, model, *arguments)
        assert (status, printed) == (1, "") and "not finite" in errors
    assert list(tmp_path.iterdir()) == [model]
