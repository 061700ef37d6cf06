"""Shows that a run which is killed at random moments ends with an unbroken run's very weights.

Arguments that it does not know go to training; without any, it trains a tiny model on drawn faces.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from twoaspect_jax.weights import checkpoints

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT)
TINY_RUN = [
    "--config=best",
    *("--config.model.query_width=8", "--config.train.average_decay=0.99"),
    *(
        "--config.data.drawn_people=9",
        "--config.model.backbone=tiny",
        "--config.model.image_size=32",
    ),
    *("--config.model.regions=4", "--config.model.region_width=8", "--config.model.feedforward=8"),
    *(
        "--config.train.batch_size=16",
        "--config.train.steps_per_epoch=10",
        "--config.train.epochs=80",
    ),
    "--config.train.checkpoint_minutes=0.005",  # so that many kills land in a save
]


def launch(flags: list[str], workdir: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "twoaspect_jax.main", *flags, f"--workdir={workdir}"]
    return subprocess.Popen(
        command,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},  # accelerators' sums are not repeatable
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(run: subprocess.Popen[str], allowed: tuple[int, ...] = (0,)) -> None:
    errors = run.communicate()[1]
    if run.returncode not in allowed:
        sys.exit(f"Training failed with status {run.returncode}:\n{errors[-3000:]}")


def wait_for_first_step(run: subprocess.Popen[str]) -> None:
    assert run.stderr
    any("Compiled the train step" in line for line in run.stderr)


def differences(first: Path, second: Path) -> list[str]:
    """Between two workdirs' latest checkpoints, optimiser included, and their summaries."""
    a, b = (checkpoints.read_checkpoint(w, checkpoints.saved_steps(w)[-1]) for w in (first, second))
    pairs = (a.model.weights, b.model.weights), (a.training, b.training)
    names = [name for x, y in pairs for name in x if not np.array_equal(x[name], y[name])]
    summaries = {(workdir / "summary.json").read_bytes() for workdir in (first, second)}
    return names + ["summary.json"] * (len(summaries) > 1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="for the moments")
    arguments, flags = parser.parse_known_args(argv)
    flags, rng = flags or TINY_RUN, random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        unbroken, broken = Path(folder, "unbroken"), Path(folder, "broken")
        run = launch(flags, unbroken)
        wait_for_first_step(run)
        began = time.monotonic()
        finish(run)
        longest = (time.monotonic() - began) / (
            arguments.kills + 1
        )  # so that the run outlasts the kills

        for kill in range(arguments.kills):
            run, sent = launch(flags, broken), SIGNALS[kill % len(SIGNALS)]
            if kill % 5 == 4:
                time.sleep(rng.uniform(0.5, 4))  # while it starts or restores
            else:
                wait_for_first_step(run)
                time.sleep(rng.uniform(0, longest))
            if run.poll() is not None:
                sys.exit(f"The run ended with status {run.returncode} before kill {kill + 1}.")
            run.send_signal(sent)
            finish(run, allowed=(0, 130, -sent))
            print(
                f"{kill + 1:3} {sent.name:8} checkpoints at {checkpoints.saved_steps(broken)}",
                flush=True,
            )
        finish(launch(flags, broken))
        if different := differences(unbroken, broken):
            sys.exit(f"The runs differ in: {', '.join(different)}")
    print(
        f"After {arguments.kills} kills, the weights, the optimiser and the summary are identical."
    )


if __name__ == "__main__":
    main()
