"""Make a data folder from photos in one folder a class, or from footage and a sheet of labels."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from twoaspect_jax.commands import options
from twoaspect_jax.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="a folder of classes; or with --labels, videos, photos and folders of them",
    )
    add("--labels", type=Path, metavar="SHEET", help="a .csv or .xlsx file; see docs/importing.md")
    add("--out", type=options.local_path, required=True, metavar="DATA", help="new or empty")
    add("--fps", type=options.rate, default=5, metavar="N", help="frames a second of a video (5)")
    add("--validation", type=_share, default=0.2, metavar="SHARE", help="of the faces (0.2)")
    add("--aligned", action="store_true", help="inputs are face crops already")
    options.add_detection(parser)


def _share(text: str) -> float:
    if options.rate(text) >= 1:
        raise ArgumentTypeError(f"{text!r} is not a share under 1, such as 0.2")
    return float(text)


def run(arguments: Namespace) -> None:
    from twoaspect_jax.importing.class_folders import read_class_folders
    from twoaspect_jax.importing.data_folder import check_free, write_data_folder
    from twoaspect_jax.importing.sheet_labels import read_sheet_labels
    from twoaspect_jax.inference.detection import FaceFinder
    from twoaspect_jax.inference.watching import CropWatcher, FaceWatcher, Watcher
    from twoaspect_jax.inference.yunet import YuNet

    check_free(arguments.out, arguments.inputs)
    if arguments.labels:
        labelled = read_sheet_labels(arguments.labels, arguments.inputs)
    elif len(arguments.inputs) == 1 and not arguments.inputs[0].is_file():
        labelled = read_class_folders(arguments.inputs[0])
    else:
        raise UserError("Name one folder that has a folder for each class, or give --labels SHEET.")
    yunet = None if arguments.aligned else YuNet(arguments.detector)

    def watcher() -> Watcher:
        return FaceWatcher(FaceFinder(yunet, arguments.detection_size)) if yunet else CropWatcher()

    print(write_data_folder(labelled, arguments.out, watcher, arguments.fps, arguments.validation))
