"""The product's side of each race: the code that users run, with random weights."""

import dataclasses
from functools import cache
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

import twoaspect_jax
from benchmarks.race import Job, peak_host_memory
from twoaspect_jax import commands
from twoaspect_jax.config import load_config
from twoaspect_jax.data.clips import ClipSampler
from twoaspect_jax.data.splits import load_data
from twoaspect_jax.devices import shardings
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.video import read_frames
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.training.batches import Batch, load_batches
from twoaspect_jax.training.start import initial_model
from twoaspect_jax.training.state import TrainState
from twoaspect_jax.training.step import TrainStep, compile_step
from twoaspect_jax.weights.saved import SavedModel


def paper_config(backbone: str) -> ConfigDict:
    return load_config("mtl", {"model.backbone": backbone, "model.weights": "none"})


def peak_memory() -> int:
    statistics = jax.devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"] if statistics else peak_host_memory()


def random_faces(frames: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (frames, 112, 112, 3), np.uint8)


def paper_model(backbone: str) -> SavedModel:
    """Random weights, with every output shown, as a trained model's are."""
    return dataclasses.replace(initial_model(paper_config(backbone)), trained=CHALLENGE.label_names)


def train(backbone: str, frames: int) -> Job:
    """From 112 px bytes on the device: augmentation, forward, backward and Adam."""
    config, devices = paper_config(backbone), jax.devices()[:1]
    config.train.batch_size = frames
    model, (replicated, sharded) = initial_model(config), shardings(devices)
    step = TrainStep(model.spec, config, {}, 100_000, devices)
    state = TrainState.create(model.spec, model.weights, config, step.optimizer)
    state, key = jax.device_put(jax.tree.map(np.array, (state, jax.random.PRNGKey(0))), replicated)
    labels = np.random.default_rng(0).integers(0, 2, (frames, 15)).astype(np.float32)
    starts = np.arange(frames) % config.data.clip_length == 0
    timeline = np.ones(frames, np.float32), starts, starts
    batch = jax.device_put(Batch(random_faces(frames), labels, *timeline), sharded)
    compiled = cache(lambda: compile_step(step.lower(state)))  # the first call's time shows this

    def run() -> None:
        nonlocal state
        state, _ = compiled()(state, batch, key)

    return Job(run, frames, lambda: jax.block_until_ready(state), peak_memory)


def infer(backbone: str, frames: int) -> Job:
    """From 112 px bytes on the host to smoothed probabilities on the host."""
    predictor = Predictor([paper_model(backbone)])
    count = max(frames, 8 * predictor.batch_size)  # a stream of batches, as in every command
    batches = np.split(random_faces(count), count // predictor.batch_size)

    def run() -> None:
        logits = np.concatenate(list(predictor.stream_logits(batches)))
        predictor.outputs(predictor.smooth(logits, np.ones(count), np.arange(count) == 0))

    return Job(run, count, peak_memory=peak_memory)


def loader(root: Path, frames: int) -> Job:
    """From the prepared data set to batches on the device, a whole pass at a time."""
    data = load_config("mtl", {"data.root": str(root), "data.keep_partial_labels": True}).data
    split = load_data(data)[0]
    sampler = ClipSampler(split.rows, frames, data.clip_length, seed=0)
    steps = range(sampler.steps_per_pass)

    def run() -> None:
        for batch in load_batches(split, sampler, steps, shardings(jax.devices()[:1])[1]):
            batch.faces.block_until_ready()

    return Job(run, frames * len(steps))


def predict_command(model: Path, video: Path, detector: Path) -> Job:
    """The whole command, with only imports and compilation left out."""
    out = model.with_suffix(".csv")
    argv = ["predict", str(model), str(video), "--detector", str(detector), "--out", str(out)]
    return Job(lambda: commands.main(argv), sum(1 for _ in read_frames(video)))


def streamed_frame(model: Path, video: Path, detector: Path) -> Job:
    stream, pixels = (
        twoaspect_jax.load(model, detector=detector).stream(),
        next(read_frames(video))[1],
    )
    return Job(lambda: stream.push(pixels), 1)
