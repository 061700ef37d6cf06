"""Times the product beside plain and tuned PyTorch, in turns, on the device that is present.

It needs the `torch` extra, and no data or download. docs/performance.md explains each figure.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.race import Contender, Job, race, run_apart

from twoaspect_jax.reports.tables import text_table

PARTS = ("infer", "train", "loader", "runs", "host", "prepare")
COMPILE_MODES = ("off", "default", "reduce-overhead", "max-autotune")  # the last two, on a GPU
INFERENCE_BATCHES = (8, 2, 4, 16, 32), (256, 128, 512, 1024)  # PyTorch's, on a CPU and on a GPU
TARGETS = {  # on a CPU, and on a GPU
    "train_vs_plain": ("1.3", ""),
    "infer_vs_tuned": ("1.3", "2"),
    "train_vs_tuned": ("", "2"),
    "train_64_vs_tuned": ("", "2"),
    "train_64_memory_vs_plain": ("", "0.5 or less"),
    "data_set_frames_per_second": ("", "15000"),
    "data_set_vs_bare_step": ("", "0.9"),
    "host_seconds_an_epoch": ("2 or less", "2 or less"),
    "warm_start_seconds": ("12 or less", ""),
    "prepare_seconds": ("60 or less", "60 or less"),
    "prepare_time_for_10x_rows": ("11 or less", "11 or less"),
    "predict_vs_bare_model": ("0.7", "0.7"),
}

Entry = tuple[int, Any]  # PyTorch's frames in a batch, and its Tuning


def job(module: str, name: str, *arguments: Any) -> Job:
    """Imports in the contender's own process, so that no process holds both frameworks."""
    return getattr(import_module(f"benchmarks.{module}"), name)(*arguments)


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path):
        from benchmarks import pytorch

        self.options, self.scratch = options, scratch
        self.on_gpu = pytorch.DEVICE == "cuda"
        self.frames = options.frames or (256 if self.on_gpu else 32)
        modes = options.compile or COMPILE_MODES[: 4 if self.on_gpu else 2]
        self.plain, self.tunings = pytorch.Tuning(), pytorch.candidates(modes)
        self.tried: dict[tuple[str, Entry], float] = {}
        self.figures: dict[str, float] = {}
        self.spreads: dict[str, list[float]] = {}
        self.contenders: dict[str, dict[str, Any]] = {}

    def race(self, *contenders: Contender) -> Sequence[Contender]:
        with ExitStack() as running:
            for contender in contenders:
                running.enter_context(contender)
            race(contenders, self.options.rounds)
        for c in contenders:
            self.contenders[c.name] = {
                "frames_per_second": median(c.rates),
                "first_call_seconds": c.first_call_seconds,
                "peak_memory": c.peak_memory,
            }
        return contenders

    def compare(self, name: str, ours: Contender, theirs: Contender) -> None:
        ratios = [a / b for a, b in zip(ours.rates, theirs.rates, strict=True)]
        self.figures[name], self.spreads[name] = median(ratios), [min(ratios), max(ratios)]

    def fastest(self, task: str, entries: Sequence[Entry]) -> Entry:
        """Tries each in a process of its own."""

        def rate(entry: Entry) -> float:
            if (task, entry) not in self.tried:
                contender = self.pytorch(task, entry)
                try:
                    with contender:
                        self.tried[task, entry] = max(contender.take_turn() for _ in range(2))
                except EOFError:
                    sys.exit(f"{contender.name} failed. Without a compiler, use --compile off.")
                print(f"  {self.tried[task, entry]:.1f} frames/s", file=sys.stderr)
            return self.tried[task, entry]

        return max(entries, key=rate) if len(entries) > 1 else entries[0]

    def pytorch(self, task: str, entry: Entry) -> Contender:
        frames, tuning = entry
        setup = partial(job, "pytorch", task, self.options.backbone, frames, tuning)
        return Contender(f"{task}: {tuning}, {frames} frames", setup, huge_pages=tuning.tuned)

    def model(self, task: str, name: str, sizes: Sequence[int]) -> None:
        """Against plain PyTorch and the fastest tuning, each at the best of these batch sizes."""
        _, best = self.fastest(task, [(sizes[0], tuning) for tuning in self.tunings])
        setup = partial(job, "ours", task, self.options.backbone, sizes[0])
        entries = [self.fastest(task, [(n, t) for n in sizes]) for t in (self.plain, best)]
        ours, plain, tuned = self.race(
            Contender(f"{name}: ours", setup), *(self.pytorch(task, entry) for entry in entries)
        )
        self.compare(f"{name}_vs_plain", ours, plain)
        self.compare(f"{name}_vs_tuned", ours, tuned)
        self.figures[f"{name}_memory_vs_plain"] = ours.peak_memory / plain.peak_memory

    def infer(self) -> None:
        sizes = [self.frames] if self.options.frames else INFERENCE_BATCHES[self.on_gpu]
        self.model("infer", "infer", sizes)

    def train(self) -> None:
        self.model("train", "train", [self.frames])
        if self.on_gpu and not self.options.frames:
            self.model("train", "train_64", [64])

    def loader(self) -> None:
        ours, plain = (
            partial(job, side, "loader", drawn(60), self.frames) for side in ("ours", "pytorch")
        )
        pair = Contender("loader: ours", ours), Contender("loader: plain", plain, huge_pages=False)
        self.compare("loader_vs_plain", *self.race(*pair))

    def runs(self) -> None:
        from benchmarks import runs

        steps = 400 if self.on_gpu else 6
        found = runs.from_data_set(
            drawn(3), self.scratch, self.options.backbone, self.frames, steps
        )
        self.figures["data_set_frames_per_second"] = rate = found.pop("frames_per_second")
        self.figures |= found
        if bare := self.contenders.get("train: ours"):
            self.figures["data_set_vs_bare_step"] = rate / bare["frames_per_second"]

    def host(self) -> None:
        from benchmarks import host, runs

        root = runs.linked_folder(drawn(60), self.scratch / "paper-size", host.PAPER_ROWS)
        first, *later, _ = run_apart(host.epoch_seconds, root, self.scratch / "host", 20)
        self.figures["host_seconds_first_epoch"] = first
        self.figures["host_seconds_an_epoch"] = mean(later)  # the last one waits for its save

    def prepare(self) -> None:
        from benchmarks import runs

        sizes = runs.REAL_ROWS // 10, runs.REAL_ROWS
        tenth, whole = (runs.preparation(drawn(60), self.scratch, rows) for rows in sizes)
        self.figures["prepare_seconds"] = whole["seconds"]
        self.figures["prepare_time_for_10x_rows"] = whole["seconds"] / tenth["seconds"]
        self.figures["prepare_memory_for_10x_rows"] = whole["peak_memory"] / tenth["peak_memory"]

    def video(self) -> None:
        from benchmarks.ours import paper_model

        from twoaspect_jax.weights.saved import write_model_folder

        backbone, model = self.options.backbone, self.scratch / "model"
        write_model_folder(paper_model(backbone), model)
        files = model, self.options.video, self.options.detector
        command, bare, stream = self.race(
            Contender("video: the command", partial(job, "ours", "predict_command", *files)),
            Contender(
                "video: the bare model", partial(job, "ours", "infer", backbone, self.frames)
            ),
            Contender("video: a stream", partial(job, "ours", "streamed_frame", *files)),
        )
        self.compare("predict_vs_bare_model", command, bare)
        self.figures["streamed_frame_milliseconds"] = 1000 / median(stream.rates)

    def text(self) -> str:
        figures = [["", "Measured", "Spread", "Target"]]
        for name, value in self.figures.items():
            spread = " to ".join(f"{bound:.2f}" for bound in self.spreads.get(name, ()))
            figures.append([name, f"{value:.2f}", spread, TARGETS.get(name, ("", ""))[self.on_gpu]])
        contenders = [["", "Frames/s", "First call, s", "Peak memory, GB"]]
        for name, found in self.contenders.items():
            rate, seconds, memory = found.values()
            contenders.append([name, f"{rate:.1f}", f"{seconds:.1f}", f"{memory / 1e9:.2f}"])
        return f"{text_table(contenders)}\n\n{text_table(figures)}"


def drawn(people: int) -> Path:
    from twoaspect_jax.data.drawn import drawn_folder

    return drawn_folder(people)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--backbone", choices=("inception", "dinov2_small"), default="inception")
    parser.add_argument("--frames", type=int, help="the one batch size to time")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--compile", nargs="+", choices=COMPILE_MODES, help="the modes of torch.compile to try"
    )
    parser.add_argument("--video", type=Path, help="also time `twoaspect predict` on this file")
    parser.add_argument("--detector", type=Path, help="a local YuNet file, for --video")
    options = parser.parse_args()
    if options.video and not options.detector:
        from twoaspect_jax.inference.yunet import default_detector

        options.detector = default_detector()

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TWOASPECT_CACHE"] = scratch  # every first call compiles
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share the GPU
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
        benchmark = Benchmark(options, Path(scratch))
        for part in (*options.only, *["video"] * bool(options.video)):
            getattr(benchmark, part)()
    setting = {name: metadata.version(name) for name in ("jax", "torch")} | {
        "device": "gpu" if benchmark.on_gpu else f"cpu, {os.cpu_count()} cores",
        "backbone": options.backbone,
        "frames": str(benchmark.frames),
    }
    if options.json:
        details = {
            "spread": benchmark.spreads,
            "contenders": benchmark.contenders,
            "setting": setting,
        }
        print(json.dumps(benchmark.figures | details, indent=2))
    else:
        print(
            ", ".join(f"{name} {value}" for name, value in setting.items()),
            benchmark.text(),
            sep="\n\n",
        )


if __name__ == "__main__":
    main()
