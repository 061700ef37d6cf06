"""Whole runs: what they leave, how they resume, and what they do when things go wrong."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import experiments
import jax
import kill_and_resume
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import HEADLESS, TINY_RUN, tiny_config, tiny_flags

from twoaspect_jax import main
from twoaspect_jax.config import flatten, load_config, shipped_configs
from twoaspect_jax.errors import UserError
from twoaspect_jax.scoring.metrics import HEADLINE
from twoaspect_jax.settings import changes
from twoaspect_jax.training import loop
from twoaspect_jax.training.checkpoint_writer import CheckpointWriter
from twoaspect_jax.training.claim import claim
from twoaspect_jax.training.loop import train_and_evaluate
from twoaspect_jax.weights import checkpoints
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.workdir import read_metrics


def summary_of(workdir):
    return json.loads((workdir / "summary.json").read_text())


def test_what_a_run_leaves(workdir, data, cli):
    summary, metrics = summary_of(workdir), read_metrics(workdir)
    scores = [record["score"] for record in metrics if record["split"] == "validation"]
    assert (
        len(scores) == 3
        and summary["score"] == max(scores)
        and summary["last"]["score"] == scores[-1]
    )
    assert [record["step"] for record in metrics if record["split"] == "train"] == [
        5,
        10,
        15,
        20,
        25,
        30,
    ]
    assert (
        summary["rows"]
        == len((data / "validation_set_annotations.txt").read_text().splitlines()) - 1
    )
    assert b"validation/score" in next((workdir / "tensorboard").glob("events.*")).read_bytes()
    (launch,) = json.loads((workdir / "run.json").read_text())["launches"]
    assert (
        launch["versions"]["jax"] == jax.__version__
        and len(launch["devices"]) == jax.device_count()
    )

    evaluated = json.loads(cli("evaluate", workdir, "--data", data, "--json")[1])
    assert [evaluated[name] for name in HEADLINE] == pytest.approx(
        [summary[name] for name in HEADLINE], abs=1e-4
    )


@pytest.mark.slow
def test_more_epochs_go_on_and_the_best_survives_restarts(data, tmp_path, monkeypatch):
    scores, validate = iter([0.1, 0.9, 0.2, 0.3, 0.4, 0.5]), loop.validate

    def scripted(*arguments):
        model, found = validate(*arguments)
        return model, found | {"score": next(scores)}

    monkeypatch.setattr(loop, "validate", scripted)
    for epochs in (3, 3, 6):
        summary = train_and_evaluate(
            tiny_config(data, **HEADLESS, train__epochs=epochs, train__profile_steps=2), tmp_path
        )
    assert (summary["epoch"], summary["last"]["epoch"]) == (2, 6)
    assert checkpoints.saved_steps(tmp_path) == [20, 50, 60]
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_other_settings_or_data_are_refused(own_workdir, own_data):
    with pytest.raises(UserError, match=r"train\.epochs: 3 there, 2 now") as error:
        train_and_evaluate(tiny_config(own_data, seed=1, train__epochs=2), own_workdir)
    assert "seed: 0 there, 1 now" in str(error.value)
    assert train_and_evaluate(tiny_config(own_data), own_workdir) == summary_of(
        own_workdir
    )  # only moved
    labels = own_data / "training_set_annotations.txt"
    labels.write_text("\n".join(labels.read_text().splitlines()[::2]))
    with pytest.raises(UserError, match="rows or labels"):
        train_and_evaluate(tiny_config(own_data), own_workdir)


def test_a_workdir_in_use_or_in_the_data_folder_is_refused(data, tmp_path):
    with claim(tmp_path, tiny_config(data)), pytest.raises(UserError, match="Another run"):
        train_and_evaluate(tiny_config(data), tmp_path)
    with pytest.raises(UserError, match="inside the data folder"):
        train_and_evaluate(tiny_config(data), data / "run")


@pytest.mark.parametrize("victim", ["model/**/d/*", "training/**/d/*", "record/*", "**/*"])
@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(workdir, own_workdir, data, victim):
    for file in filter(os.path.isfile, (own_workdir / "checkpoints" / "30").glob(victim)):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    train_and_evaluate(tiny_config(data), own_workdir)
    assert list(own_workdir.glob("damaged/*/30"))
    assert kill_and_resume.differences(workdir, own_workdir) == []
    assert [r["step"] for r in read_metrics(own_workdir)] == [
        r["step"] for r in read_metrics(workdir)
    ]


@pytest.mark.slow
def test_a_full_disk_keeps_the_earlier_checkpoints(workdir, data, tmp_path, monkeypatch):
    save = ocp.JsonCheckpointHandler.async_save

    def until_full(self, directory, *arguments, **keywords):
        if directory.parent.name.startswith("30"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return save(self, directory, *arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(ocp.JsonCheckpointHandler, "async_save", until_full)
        train_and_evaluate(tiny_config(data), tmp_path)
    assert checkpoints.saved_steps(tmp_path) == [10, 20]
    train_and_evaluate(tiny_config(data), tmp_path)
    assert kill_and_resume.differences(workdir, tmp_path) == []


def test_a_checkpoint_that_would_not_fit_is_not_begun(own_workdir, monkeypatch):
    checkpoint = checkpoints.latest_checkpoint(own_workdir)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10**6))
    writer = CheckpointWriter(own_workdir)
    writer.save(checkpoint)
    with pytest.raises(UserError, match="1 MB are free"):
        writer.close()


@pytest.mark.slow
def test_a_loss_that_stays_infinite_stops_the_run_with_its_last_good_state(
    data, tmp_path, monkeypatch
):
    batches = loop.load_batches

    def spoilt(*arguments):
        for step, batch in enumerate(batches(*arguments)):
            yield batch._replace(labels=batch.labels * 0 + 3e38) if step >= 4 else batch

    monkeypatch.setattr(loop, "load_batches", spoilt)
    with pytest.raises(UserError, match="not finite for 20 steps"):
        train_and_evaluate(tiny_config(data), tmp_path)
    kept = checkpoints.latest_checkpoint(tmp_path)
    assert kept.training["skipped"] == kept.step - 4
    assert all(np.isfinite(array).all() for array in kept.model.weights.values())


@pytest.mark.slow
def test_running_out_of_memory_names_the_setting(data, tmp_path, monkeypatch):
    def exhausted(_):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate"
        )

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"lower train\.batch_size"):
        patch.setattr(loop, "compile_step", exhausted)
        train_and_evaluate(tiny_config(data, seed=7), tmp_path)
    train_and_evaluate(tiny_config(data), tmp_path)  # nothing was kept, so the settings may change


@pytest.mark.slow
def test_fine_tuning_a_model_folder_on_one_task(workdir, own_data, tmp_path, cli):
    for path in own_data.glob("*.txt"):
        rows = [line.split(",") for line in path.read_text().splitlines()[1:]]
        path.write_text(
            "\n".join(",".join([row[0], "-5", "-5", "-1", *["0", "1"] * 6]) for row in rows)
        )
    cli("export", workdir, "--out", tmp_path / "start")
    settings = {key: value for key, value in TINY_RUN.items() if not key.startswith("model.")}
    settings |= {"data.root": str(own_data), "model.weights": str(tmp_path / "start")}
    summary = train_and_evaluate(load_config("mtl", settings), tmp_path / "tuned")
    assert (
        summary["score"] == summary["f1_au"]
        and summary["ccc_valence"] is summary["f1_expression"] is None
    )
    before, after = load_model(workdir), load_model(tmp_path / "tuned")
    assert before.spec == after.spec
    for name, trained in (("classifiers/va/kernel", False), ("classifiers/au/kernel", True)):
        assert np.array_equal(before.weights[name], after.weights[name]) != trained


@pytest.mark.slow
def test_kills_at_random_moments_change_no_weight(capsys):
    shorter = "--config.train.epochs=8", "--config.model.interaction=none"
    kill_and_resume.main(["--kills=3", *kill_and_resume.TINY_RUN, *shorter])
    assert "identical" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=configs/mtl.py"], "--config.data.root=DATA"),
        (["--config=dmeo"], "one of best, bts, demo"),
        (["--config=demo", "--config.train.epoch=1"], "--config.train.epoch=1"),
        (["--config=demo", "--config.train.epochs=0"], "train.epochs is 0"),
        (["--config=demo", "--coordinator=here", "--hosts=2", "--host=0"], "lacks a port"),
        (["--config=demo", "--config.train.augment=maybe"], "'maybe'"),
        ([*tiny_flags("", data__drawn_people=9, model__smoothing="ema")], "one of ts, bts, none"),
        (tiny_flags("", data__drawn_people=9, model__backbone_blocks=2), "tiny cannot be cut"),
        (
            ["--config=best", "--config.data.drawn_people=9", "--config.model.backbone_blocks=13"],
            "use 0 to 12 with dinov2_small",
        ),
    ],
)
def test_mistakes_in_the_command(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit) as stop:
        main.main([*flags, f"--workdir={tmp_path}"])
    assert stop.value.code and message in capsys.readouterr().err


def test_only_the_demo_draws_its_data_and_mtl_is_the_paper():
    assert [name for name in shipped_configs() if load_config(name).data.drawn_people] == ["demo"]
    assert changes(flatten(load_config("mtl"))) == {}


@pytest.mark.slow
def test_the_experiment_tool_writes_its_tables_and_resumes(data, tmp_path):
    skips = [f"--skip={text}" for text in ("VGG", "SMM", "Single", "BTS")]
    arguments = [
        "paper",
        "--seeds=2",
        f"--out={tmp_path}",
        *skips,
        *tiny_flags(data, **HEADLESS)[1:],
    ]
    experiments.main(arguments)
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*/checkpoints/*")}
    experiments.main(arguments)
    assert saved == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*/checkpoints/*")}
    scores = [summary_of(run)["score"] for run in tmp_path.glob("two-perspectives-ts/*")]
    cell = f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}"
    assert f"| Two perspectives, TS | {cell} |" in (tmp_path / "table1_ablation.md").read_text()
    assert cell.replace("±", r"$\pm$") in (tmp_path / "table2_per_task.tex").read_text()
