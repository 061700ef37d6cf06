"""From a model to a submission and a report."""

import dataclasses
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from support import GOOD_ROW, tiny_model, write_lines

from twoaspect_jax.data.annotations import HEADER, read_rows
from twoaspect_jax.errors import UserError
from twoaspect_jax.reports.figure_files import write_figures
from twoaspect_jax.reports.page import draw_plots
from twoaspect_jax.reports.runs import study_run
from twoaspect_jax.scoring import submissions
from twoaspect_jax.scoring.thresholds import Thresholds
from twoaspect_jax.versions import read_json
from twoaspect_jax.weights.saved import write_model_folder

VALIDATION = "validation_set_annotations.txt"


@pytest.fixture
def submit(cli, data, tmp_path):
    def run(models, test_list, out=tmp_path / "out.txt"):
        return cli(
            "submit",
            *models,
            "--list",
            test_list,
            "--images",
            data / "cropped_aligned",
            "--out",
            out,
        )

    return run


def test_a_submission_scores_as_evaluate_does(workdir, model_folder, data, tmp_path, cli, submit):
    models = workdir, model_folder
    submit(models, data / VALIDATION)
    scored = json.loads(cli("score", data / VALIDATION, tmp_path / "out.txt", "--json")[1])
    evaluated = json.loads(cli("evaluate", *models, "--data", data, "--json", "--batch-size=5")[1])
    assert scored["score"] == pytest.approx(evaluated["score"], abs=1e-5)


def test_submit_follows_the_list_and_fills_missing_images(model_folder, data, tmp_path, submit):
    rows = read_rows(data / VALIDATION)
    images = list(rows.images[rows.videos == "validation-0"])
    listed = [*images[::-1], images[3], "validation-0/99999.jpg", "validation-0/00000.jpg"]
    status, out, _ = submit(
        [model_folder], write_lines(tmp_path / "list.txt", *(f"{i}," for i in listed))
    )
    header, *lines = (line.split(",") for line in (tmp_path / "out.txt").read_text().splitlines())
    assert status == 0 and "2 had no image" in out and header == HEADER.split(",")
    assert [line[0] for line in lines] == listed
    assert all(
        len(line) == 16 and line[3].isdigit() and set(line[4:]) <= {"0", "1"} for line in lines
    )
    by_image = {line[0]: line[1:] for line in lines[:-3]}
    assert [line[1:] for line in lines[-3:]] == [by_image[images[i]] for i in (3, -1, 0)]
    assert by_image[images[0]] != by_image[images[-1]]


def test_submit_uses_the_models_thresholds(data, tmp_path, submit):
    limits = Thresholds([0.0] * 6 + [1.0] * 6)
    write_model_folder(dataclasses.replace(tiny_model(), thresholds=limits), tmp_path / "model")
    submit([tmp_path / "model"], data / VALIDATION)
    assert (read_rows(tmp_path / "out.txt").labels[:, 3:] == np.repeat([1, 0], 6)).all()


def test_a_submission_is_whole_or_absent(model_folder, data, tmp_path, submit, monkeypatch):
    last_one = write_lines(tmp_path / "out.txt", GOOD_ROW).read_text()
    test_list = write_lines(tmp_path / "list.txt", "unknown/1.jpg")
    assert "line 2: no listed image of the video unknown" in submit([model_folder], test_list)[2]
    shutil.copy(data / VALIDATION, test_list)
    assert "would be overwritten" in submit([model_folder], test_list, out=test_list)[2]

    def disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(submissions, "format_row", disk_full)
    assert "No space left" in submit([model_folder], test_list)[2]
    assert (tmp_path / "out.txt").read_text() == last_one and len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
def test_the_report_is_self_contained_and_keeps_names_as_text(workdir, own_data, tmp_path, cli):
    name = "_<script>$^^$&"
    run = shutil.copytree(workdir, tmp_path / name)
    for video in (own_data / "cropped_aligned").glob("validation-*"):
        video.rename(video.with_name(f"<b>$^^${video.name}"))
    labels = own_data / VALIDATION
    labels.write_text(labels.read_text().replace("validation-", "<b>$^^$validation-"))
    assert cli("report", run, "--data", own_data, "--out", tmp_path / "report.html")[0] == 0

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attrs: tags.append((tag, dict(attrs))),
        texts.append,
    )
    parser.feed((tmp_path / "report.html").read_text())
    assert str(run) in texts and "Learned mu" in texts
    assert not {"script", "link", "b"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(sources) == 6 and all(source.startswith("data:image/png") for source in sources)

    figures = tmp_path / "report-figures"
    assert len(list(figures.glob("*.pdf"))) == len(list(figures.glob("*.csv"))) == 6
    shown, scores = pd.read_csv(figures / "au_scores.csv"), read_json(workdir / "summary.json")
    assert dict(zip(shown["au"], shown["f1"], strict=True)) == pytest.approx(
        scores["f1_by_au"], abs=1e-4
    )


def test_figures_leave_out_unlabelled_tasks_and_replace_only_their_own(workdir, own_data, tmp_path):
    rows = [line.split(",") for line in (own_data / VALIDATION).read_text().splitlines()[1:]]
    lines = [",".join([row[0], "-5", "-5", "4", *["-1"] * 12]) for row in rows]
    (own_data / VALIDATION).write_text("\n".join(lines))
    run = dataclasses.replace(study_run(workdir, own_data), stages={})
    shared, (own,) = plots = draw_plots([run])
    assert shared["au_scores"] is None and own["timelines"].data["output"].nunique() == 1
    (matrix,) = own["agreement"].figure.axes
    assert matrix.child_axes[0].get_ylabel() == "Share of the label"

    for suffix in (".svg", ".svg", ".pdf", ".pdf"):
        write_figures(tmp_path / "figures", suffix, *plots)
    assert set(pd.read_csv(tmp_path / "figures/agreement.csv")["expression_label"]) == {"Happiness"}
    (tmp_path / "figures/curves.csv").write_text("my notes")
    with pytest.raises(UserError, match="would be lost"):
        write_figures(tmp_path / "figures", ".pdf", *plots)
