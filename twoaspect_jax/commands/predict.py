"""Predict AUs, expression, valence and arousal for each face in videos, photos and folders."""

import hashlib
from argparse import ArgumentParser, Namespace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import twoaspect_jax
from twoaspect_jax.commands import options
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import is_stream
from twoaspect_jax.outputs import Kind, check_outputs
from twoaspect_jax.spreadsheets import write_table

if TYPE_CHECKING:
    from twoaspect_jax.api import Model
    from twoaspect_jax.inference.media import Clip
    from twoaspect_jax.reports.recording import Recording
    from twoaspect_jax.weights.saved import SavedModel

# With the models, these decide what is written.
DECISIVE = "aligned detector detection_size fps smoothing one_way mirror precision overlay plot"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"{options.MODEL_HELP}; more models may follow it")
    add("inputs", nargs="+", metavar="INPUT", help="a video, a photo or a folder")
    output: dict[str, Any] = {"type": options.local_path}
    add("--out", **output, required=True, metavar="FILE.csv", help="one row per face per frame")
    add("--summary", **output, metavar="FILE.csv", help="one row per person per video")
    add(
        "--overlay", **output, metavar="PATH", help="the input with results: .mp4, .png or a folder"
    )
    add("--plot", **output, metavar="PATH", help="a timeline for each face: .png, .pdf or a folder")
    add("--fps", type=options.rate, metavar="N", help="predict only so many frames a second")
    add("--no-smoothing", dest="smoothing", action="store_false", help="judge each frame alone")
    add("--one-way", action="store_true", help="smooth forward only, as a live stream does")
    add("--aligned", action="store_true", help="inputs are face crops; a folder is one sequence")
    add("--force", action="store_true", help="use a model that knows only drawn faces on others")
    options.add_detection(parser)
    options.add_predictor_options(parser)


def run(arguments: Namespace) -> None:
    from twoaspect_jax.api import Model
    from twoaspect_jax.inference.results import csv_file, table_kind
    from twoaspect_jax.reports.batch import Batch
    from twoaspect_jax.reports.drawings import plan_drawings
    from twoaspect_jax.reports.recording import Output

    names, clips, problems = _sort_out(arguments)
    models = options.load_models(names)
    label_set = models[0].spec.label_set
    table = Output(arguments.out, table_kind(label_set), partial(csv_file, label_set))
    drawings = plan_drawings(clips, label_set, arguments.overlay, arguments.plot, arguments.fps)
    written = [name for output in chain([table], *drawings.values()) for name in output.names()]
    read = chain(options.model_files(names), *(clip.files for clip in clips))
    read = chain(read, map(Path, arguments.inputs), filter(None, [arguments.detector]))
    check_outputs(written + _summary_names(arguments, models[0]), read)

    predictor = options.make_predictor(models, arguments)
    detection = arguments.detector, arguments.detection_size
    model = Model(predictor, arguments.aligned, *detection, arguments.force)
    model.check_suits(clips)
    options.name_untrained(predictor)
    predict = partial(
        model.predict_clips,
        two_way=not arguments.one_way,
        fps=arguments.fps,
        smoothing=arguments.smoothing,
    )
    summarise = partial(_summarise, model, arguments) if arguments.summary else None
    Batch(predict, _settings(models, arguments), table, drawings, problems, summarise).run()


def _summary_names(arguments: Namespace, model: "SavedModel") -> list[tuple[Path, Kind]]:
    if not arguments.summary:
        return []
    from twoaspect_jax.inference.summary import summary_kind
    from twoaspect_jax.reports.recording import partial_name

    if is_stream(arguments.out):
        raise UserError("The summary is made from the table; give --out a file.")
    paths = dict.fromkeys([arguments.summary, partial_name(arguments.summary)])
    return [(path, summary_kind(model.spec.label_set)) for path in paths]


def _summarise(model: "Model", arguments: Namespace, table: "Recording") -> None:
    """Where the table replaces no earlier one, neither does its summary."""
    from twoaspect_jax.inference.summary import whole_videos
    from twoaspect_jax.reports.recording import partial_name

    if table.written and not table.failure:
        whole = table.written == table.output.path
        path = arguments.summary if whole else partial_name(arguments.summary)
        write_table(path, map(model.summary, whole_videos(table.written, arguments.aligned)))


def _settings(models: list["SavedModel"], arguments: Namespace) -> str:
    digest = hashlib.sha256()
    for model in models:
        for name in sorted(model.weights):
            digest.update(model.weights[name].tobytes())
    chosen = [getattr(arguments, name) for name in DECISIVE.split()]
    described = [model.describe() for model in models]
    return ascii([twoaspect_jax.__version__, digest.hexdigest(), described, chosen])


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
    return models, list(dict.fromkeys(clips)), problems
