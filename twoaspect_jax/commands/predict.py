"""Predict AUs, expression, valence and arousal for each face in videos, photos and folders."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from twoaspect_jax.commands import options
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import protect_inputs

if TYPE_CHECKING:
    from twoaspect_jax.inference.media import Clip


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{options.MODEL_HELP}; more models may follow it")
    add("inputs", nargs="+", metavar="INPUT", help="a video, a photo or a folder")
    add(
        "--out",
        type=options.local_path,
        required=True,
        metavar="FILE.csv",
        help="one row per face per frame",
    )
    add("--aligned", action="store_true", help="inputs are face crops; a folder is one sequence")
    add(
        "--detector", type=Path, metavar="FILE", help="a local YuNet file, in place of the download"
    )
    add(
        "--detection-size",
        type=options.positive,
        default=640,
        metavar="PIXELS",
        help="the longer side at which faces are sought; raise it for small faces (640)",
    )
    add(
        "--overlay",
        type=options.local_path,
        metavar="FILE",
        help="the input with results drawn on: .mp4 or .png",
    )
    add("--plot", type=options.local_path, metavar="FILE.png", help="a timeline for each face")
    add("--one-way", action="store_true", help="smooth forward only, as a live stream does")
    options.add_predictor_options(parser)


def run(arguments: Namespace) -> None:
    from tqdm import tqdm

    from twoaspect_jax import api
    from twoaspect_jax.devices import use_compilation_cache
    from twoaspect_jax.inference.media import count_frames
    from twoaspect_jax.inference.results import csv_rows, csv_writer

    models, clips, problems = _sort_out(arguments)
    read = chain(options.model_files(models), *(clip.files for clip in clips))
    read = chain(read, map(Path, arguments.inputs), filter(None, [arguments.detector]))
    protect_inputs([arguments.out, arguments.overlay, arguments.plot], read)
    drawings = _drawings(arguments, clips)
    use_compilation_cache()
    settings = ("aligned", "detector", "detection_size", "batch_size", "mirror", "precision")
    model = api.load(*models, **{name: getattr(arguments, name) for name in settings})

    counts = [count_frames(clip) for clip in clips]
    with ExitStack() as held:
        table = held.enter_context(csv_writer(arguments.out))
        painters = [held.enter_context(drawing) for drawing in drawings]
        total = sum(filter(None, counts)) if all(counts) else None
        bar = held.enter_context(tqdm(desc="Predicting", total=total, unit=" frames"))
        try:
            for frame in model.predict_clips(
                clips, two_way=not arguments.one_way, on_read=bar.update
            ):
                table.writerows(csv_rows(frame))
                for paint in painters:
                    paint(frame)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError(
            "\n".join([*problems, f"The rows that could be made are in {arguments.out}."])
        )


def _sort_out(arguments: Namespace) -> tuple[list[str], list["Clip"], list[str]]:
    """The models, the clips to predict, and a message for each input that gives none."""
    from twoaspect_jax.inference.media import find_clips
    from twoaspect_jax.weights.loading import names_a_model

    models, inputs = [arguments.model], list(arguments.inputs)
    while len(inputs) > 1 and names_a_model(inputs[0]):
        models.append(inputs.pop(0))
    clips, problems = [], []
    for source in inputs:
        try:
            clips += find_clips(Path(source), arguments.aligned)
        except UserError as error:
            problems.append(str(error))
    if not clips:
        raise UserError("\n".join(problems))
    return models, clips, problems


def _drawings(arguments: Namespace, clips: list["Clip"]) -> list[Any]:
    """Context managers, each of which gives a function to call with every frame."""
    drawings = []
    if (arguments.overlay or arguments.plot) and len(clips) > 1:
        raise UserError(
            f"--overlay and --plot show one video or photo, and there are {len(clips)}."
        )
    if arguments.overlay:
        from twoaspect_jax.reports.overlay_file import overlay_file

        drawings.append(overlay_file(arguments.overlay, clips[0]))
    if arguments.plot:
        from twoaspect_jax.reports.timeline_plot import timeline_file

        drawings.append(timeline_file(arguments.plot))
    return drawings
