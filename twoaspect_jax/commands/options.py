"""Arguments that several commands share."""

import logging
import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from twoaspect_jax.model.spec import PRECISIONS
from twoaspect_jax.user_code import run_file

if TYPE_CHECKING:
    from twoaspect_jax.inference.predictor import Predictor
    from twoaspect_jax.weights.saved import SavedModel

log = logging.getLogger(__name__)

MODEL_HELP = "emotieff-b0, a workdir (its best checkpoint), a model folder or a Hugging Face id"


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def local_path(text: str) -> Path:
    """For outputs: Path would make a folder named "gs:" of an address."""
    if "://" in text:
        raise ArgumentTypeError(f"{text} is an address; only a workdir may be in a bucket")
    return Path(text)


def add_predictor_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--batch-size",
        type=positive,
        default=0,
        help="faces at a time; results do not depend on it",
    )
    parser.add_argument(
        "--mirror",
        action=BooleanOptionalAction,
        help="average each face with its mirror image (default: as the model was validated)",
    )
    add_precision(parser)
    add_code(parser)


def add_detection(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--detector", type=Path, metavar="FILE", help="a local YuNet file, in place of the download"
    )
    add(
        "--detection-size",
        type=positive,
        default=0,
        metavar="PIXELS",
        help="search every frame with its longer side at this size; for very small faces",
    )


def add_code(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--code",
        action="append",
        default=[],
        metavar="FILE.py",
        help="run this file first, to register a backbone of your own; may be repeated",
    )


def run_code(arguments: Namespace) -> None:
    for file in getattr(arguments, "code", ()):
        run_file(file)


def add_precision(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="of the backbone; auto suits the device (default: the model's train.precision)",
    )


def add_models(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help=f"{MODEL_HELP}; several are averaged"
    )
    add_predictor_options(parser)


def add_images(parser: ArgumentParser, help: str, required: bool = False) -> None:
    parser.add_argument(
        "--images",
        type=Path,
        action="append",
        default=[],
        required=required,
        metavar="DIR",
        help=help,
    )


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def load_models(names: list[str]) -> list["SavedModel"]:
    from twoaspect_jax.weights.loading import load_model

    return [load_model(name) for name in names]


def make_predictor(models: list["SavedModel"], arguments: Namespace) -> "Predictor":
    from twoaspect_jax.devices import use_compilation_cache
    from twoaspect_jax.inference.predictor import Predictor

    use_compilation_cache()
    return Predictor(models, arguments.batch_size, arguments.mirror, arguments.precision)


def name_untrained(predictor: "Predictor") -> None:
    if predictor.untrained:
        untrained = predictor.label_set.in_words(predictor.untrained)
        log.info("Left empty, as no label trained them: %s.", untrained)


def model_files(models: list[str] | list[Path]) -> Iterator[Path]:
    """The files that make up local models, which no output may replace."""
    for model in map(Path, models):
        yield model
        yield from (model / name for name in ("config.json", "model.safetensors", "run.json"))
        yield from (model / name for name in ("metrics.jsonl", "summary.json"))
