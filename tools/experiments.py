"""Runs a study over several seeds, and writes its tables as Markdown and LaTeX.

`paper` is the paper's comparisons. `best` is configs/best.py, and then the same with one setting
changed in each row. The same command resumes. --config.SETTING applies to every run.
"""

import argparse
import math
import re
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from twoaspect_jax.commands.options import local_path
from twoaspect_jax.commands.setting_flags import add_setting_flags, overrides_from
from twoaspect_jax.config import default_config, flatten, load_config
from twoaspect_jax.errors import command_line
from twoaspect_jax.files import write_text
from twoaspect_jax.reports.tables import TITLES, latex_table, markdown_table
from twoaspect_jax.settings import changes

Settings = dict[str, Any]
Results = dict[str, list[dict[str, Any]]]  # by row: one summary for each seed

PAPER = {
    "VGG16 baseline": "vgg16_baseline",
    "SMM": "smm",
    "Single perspective, TS": "single_perspective",
    "Two perspectives, no smoothing": "no_smoothing",
    "Two perspectives, BTS": "bts",
    "Two perspectives, TS": "mtl",
}
REFERENCES = {"paper": "Two perspectives, TS", "best": "best.py"}  # what rows are compared with
ONE_CHANGE: dict[str, tuple[str, Any]] = {
    "complete rows only": ("data.keep_partial_labels", False),
    "balanced clips": ("data.balance", 0.5),
    "the paper's region encoders": ("model.region_pooling", "convolution"),
    "dropout on the regions": ("model.region_dropout", 0.3),
    "one perspective": ("model.interaction", "single"),
    "no smoothing": ("model.smoothing", "none"),
    "one-way smoothing": ("model.smoothing", "ts"),
    "smoothing by rows": ("model.time_aware", False),
    "an initial state": ("model.initial_state", True),
    "full class weights": ("loss.class_weight_power", 1.0),
    "equal task weights": ("loss.au", 1.0),
    "no weight decay": ("train.weight_decay", 0.0),
    "no AU thresholds": ("eval.tune_thresholds", False),
    "no mirror averaging": ("eval.mirror", False),
}
WITH_A_VIT: dict[str, tuple[str, Any]] = {  # these need a pretrained backbone and augmentation
    "the last block alone": ("model.averaged_blocks", 1),
    "a frozen backbone": ("model.freeze_backbone", True),
    "no warp": ("train.warp", 0.0),
}
# With --drawn: a model and a budget that take two cores half a minute a run.
DRAWN: Settings = {
    "data.drawn_people": 120,
    "data.clip_length": 8,
    "model.backbone": "tiny",
    "model.freeze_backbone": False,
    "model.image_size": 42,
    "model.regions": 12,
    "model.region_width": 16,
    "model.feedforward": 64,
    "model.query_width": 0,
    "train.epochs": 1,
    "train.steps_per_epoch": 400,
    "train.batch_size": 32,
    "train.learning_rate": 3e-3,
    "train.backbone_rate": 1.0,  # the tiny backbone is not pretrained
    "train.augment": False,
    "eval.batch_size": 64,
}


def changes_in(config_name: str) -> Settings:
    return changes(flatten(load_config(config_name)))


def paper_study(common: Settings) -> dict[str, Settings]:
    return {title: common | changes_in(name) for title, name in PAPER.items()}


def best_study(common: Settings) -> dict[str, Settings]:
    best = changes_in("best") | common
    changed = ONE_CHANGE | ({} if best["model.backbone"] == "tiny" else WITH_A_VIT)
    rows = {title: best | {name: value} for title, (name, value) in changed.items()}
    return {REFERENCES["best"]: best} | rows


def run_study(rows: dict[str, Settings], seeds: int, out: Path, equal_steps: bool) -> Results:
    from twoaspect_jax.data.splits import load_data
    from twoaspect_jax.devices import use_compilation_cache
    from twoaspect_jax.training.loop import train_and_evaluate
    from twoaspect_jax.workdir import read_metrics

    use_compilation_cache()
    shared, first = {}, load_config("mtl", next(iter(rows.values())))
    if equal_steps and not first.train.steps_per_epoch:
        rows_in_first = len(load_data(first.data)[0].rows)
        shared["train.steps_per_epoch"] = math.ceil(rows_in_first / first.train.batch_size)
    results: Results = {title: [] for title in rows}
    for title, settings in rows.items():
        for seed in range(seeds):
            workdir = out / re.sub(r"\W+", "-", title.lower()) / f"seed-{seed}"
            summary = train_and_evaluate(
                load_config("mtl", settings | shared | {"seed": seed}), workdir
            )
            losses = [record["loss"] for record in read_metrics(workdir) if record.get("loss")]
            results[title].append(summary | {"loss": mean(losses[len(losses) * 9 // 10 :])})
    return results


def spread(values: list[Any], sign: str = "") -> str:
    """The mean and the sample standard deviation over seeds."""
    if None in values:
        return "-"
    return f"{mean(values):{sign}.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")


def tables(study: str, results: Results) -> dict[str, list[list[str]]]:
    def cells(title: str, names: Any) -> list[str]:
        return [spread([run[name] for run in results[title]]) for name in names]

    per_task = [["Model", *TITLES.values()], *([title, *cells(title, TITLES)] for title in results)]
    reference = REFERENCES[study]
    ablation = [["Model", "Score", "Change", "Training loss"]]
    for title, runs in results.items():
        change = [
            run["score"] - base["score"] for run, base in zip(runs, results[reference], strict=True)
        ]
        score, loss = cells(title, ("score", "loss"))
        ablation.append([title, score, "" if title == reference else spread(change, "+"), loss])
    return {"table1_ablation": ablation, "table2_per_task": per_task}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study", choices=("paper", "best"))
    parser.add_argument(
        "--out", type=local_path, help="for the runs and the tables (runs/STUDY-study)"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--drawn", action="store_true", help="a tiny model on drawn faces; needs no data"
    )
    parser.add_argument(
        "--skip", action="append", default=[], metavar="TEXT", help="rows whose title has it"
    )
    add_setting_flags(parser, default_config())
    arguments = parser.parse_args(argv)
    if arguments.seeds < 1:
        parser.error("--seeds must be 1 or more")
    out = arguments.out or Path("runs", f"{arguments.study}-study")

    common = (DRAWN if arguments.drawn else {}) | overrides_from(arguments)
    rows = {"paper": paper_study, "best": best_study}[arguments.study](common)
    for title in list(rows):
        if title not in REFERENCES.values() and any(text in title for text in arguments.skip):
            del rows[title]
        elif arguments.drawn and rows[title]["model.backbone"] != "tiny":
            rows[title]["model.freeze_backbone"] = True  # fine-tuning one would take hours
            if rows[title]["model.backbone"] == "vgg16":  # XLA is slow on its 2x2 maps below 48 px
                rows[title]["model.image_size"] = 48
    with command_line():
        results = run_study(rows, arguments.seeds, out, equal_steps=arguments.study == "best")
        for name, table in tables(arguments.study, results).items():
            write_text(out / f"{name}.md", markdown_table(table))
            write_text(out / f"{name}.tex", latex_table(table))
            print(markdown_table(table))


if __name__ == "__main__":
    main()
