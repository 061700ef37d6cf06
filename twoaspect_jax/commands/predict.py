"""Predict AUs, expression, valence and arousal for each face in videos, photos and folders."""

import logging
from argparse import ArgumentParser, Namespace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from twoaspect_jax.commands import options
from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import LabelSet
from twoaspect_jax.outputs import check_outputs, holds_data
from twoaspect_jax.progress import progress_bar
from twoaspect_jax.stopping import Interrupted, stop_requests

if TYPE_CHECKING:
    from twoaspect_jax.api import Model
    from twoaspect_jax.inference.media import Clip
    from twoaspect_jax.reports.recording import Output

log = logging.getLogger(__name__)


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
    from twoaspect_jax.api import Model

    names, clips, problems = _sort_out(arguments)
    models = options.load_models(names)
    outputs = _outputs(arguments, clips, models[0].spec.label_set)
    read = chain(options.model_files(names), *(clip.files for clip in clips))
    read = chain(read, map(Path, arguments.inputs), filter(None, [arguments.detector]))
    check_outputs([name for output in outputs for name in output.names()], read)
    predictor = options.make_predictor(models, arguments)
    model = Model(predictor, arguments.aligned, arguments.detector, arguments.detection_size)
    options.name_untrained(predictor)
    _record(model, clips, outputs, problems, two_way=not arguments.one_way)


def _record(
    model: "Model", clips: list["Clip"], outputs: list["Output"], problems: list[str], two_way: bool
) -> None:
    from twoaspect_jax.api import UnreadInputs
    from twoaspect_jax.reports.recording import Recording

    table, *drawings = recordings = [Recording(output) for output in outputs]
    counts = [clip.count_frames() for clip in clips]
    total = sum(filter(None, counts)) if all(counts) else None
    finished = False
    with stop_requests() as stop, progress_bar("Predicting", "frames", total=total) as bar:
        frames = model.predict_clips(
            clips, two_way=two_way, on_read=bar.update, stopped=stop.is_set
        )
        try:
            for frame in frames:
                table.add(frame)
                if table.failure:
                    break
                for drawing in () if stop.is_set() else drawings:  # they would hold up the rows
                    drawing.add(frame)
            else:
                finished = True
        except UserError as error:
            problems.append(str(error))
            finished = isinstance(error, UnreadInputs)
        except KeyboardInterrupt:
            stop.set()
        finally:
            finished &= not stop.is_set()
            written = [recording.end(finished, not problems) for recording in recordings]

    problems += [recording.failure for recording in recordings if recording.failure]
    notes = []
    for output, file in zip(outputs, written, strict=True):
        if file and (problems or not finished):
            notes.append(f"What could be made is in {file}.")
        if file != output.path and holds_data(output.path):
            notes.append(f"{output.path} is from an earlier run, and was left as it is.")
    if stop.is_set():
        raise Interrupted("\n".join(["Stopped.", *problems, *notes]))
    if problems:
        raise UserError("\n".join(problems + notes))
    for note in notes:
        log.warning(note)


def _sort_out(arguments: Namespace) -> tuple[list[str], list["Clip"], list[str]]:
    """The models, the clips to predict, and a message for each input that gives none."""
    from twoaspect_jax.inference.media import KNOWN_SUFFIXES, find_clips
    from twoaspect_jax.weights.loading import names_a_model

    is_media = Path(arguments.model).suffix.lower() in KNOWN_SUFFIXES
    if is_media and not names_a_model(arguments.model):
        raise UserError(
            f"MODEL is missing: {arguments.model} is a video or photo. "
            f"Name {options.MODEL_HELP} before the inputs."
        )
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


def _outputs(arguments: Namespace, clips: list["Clip"], label_set: LabelSet) -> list["Output"]:
    """The table, and then the drawings."""
    from twoaspect_jax.inference.results import csv_file, table_kind
    from twoaspect_jax.reports.recording import Output

    outputs = [Output(arguments.out, table_kind(label_set), partial(csv_file, label_set))]
    if (arguments.overlay or arguments.plot) and len(clips) > 1:
        raise UserError(
            f"--overlay and --plot show one video or photo, and there are {len(clips)}."
        )
    if arguments.overlay:
        from twoaspect_jax.reports.overlay_file import overlay_output

        outputs.append(overlay_output(arguments.overlay, clips[0], label_set))
    if arguments.plot:
        from twoaspect_jax.reports.timeline_plot import timeline_output

        outputs.append(timeline_output(arguments.plot, label_set))
    return outputs
