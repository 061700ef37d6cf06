"""Write a challenge submission: one row for each line of the test list."""

from argparse import ArgumentParser, Namespace
from itertools import chain
from pathlib import Path

from twoaspect_jax.commands import options
from twoaspect_jax.errors import UserError
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.outputs import check_outputs


def add_arguments(parser: ArgumentParser) -> None:
    options.add_models(parser)
    parser.add_argument(
        "--list", type=Path, required=True, metavar="TEST_LIST", help="an image a line"
    )
    options.add_images(parser, "the folder of the videos' folders; may be repeated", required=True)
    parser.add_argument("--out", type=options.local_path, required=True, metavar="FILE")


def run(arguments: Namespace) -> None:
    import numpy as np

    from twoaspect_jax.data.annotations import read_rows
    from twoaspect_jax.data.folder import Split, image_folders, locate_images
    from twoaspect_jax.inference.rows import predict_rows
    from twoaspect_jax.scoring.submissions import (
        nearest_with_image,
        submission_kind,
        write_submission,
    )

    rows = read_rows(arguments.list, "list", CHALLENGE)  # whatever labels it has are ignored
    folders = [found for folder in arguments.images for found in (folder, *image_folders(folder))]
    paths = locate_images(rows, folders)
    present = paths != ""
    nearest = nearest_with_image(rows, present)
    read = chain([arguments.list], options.model_files(arguments.models), map(Path, paths[present]))
    models = options.load_models(arguments.models)
    label_set = models[0].spec.label_set
    check_outputs([(arguments.out, submission_kind(label_set))], read)
    predictor = options.make_predictor(models, arguments)
    if predictor.untrained:
        raise UserError(
            f"A submission needs every task, and no label trained these outputs: "
            f"{label_set.in_words(predictor.untrained)}. Train on rows that have them, or name a "
            "second MODEL that was."
        )

    predictions = np.empty((len(rows), len(label_set.label_names)))
    predictions[present] = predict_rows(predictor, Split(rows, paths)[present]).predictions
    write_submission(arguments.out, rows.images, predictions[nearest], label_set)
    print(
        f"Wrote {len(rows):,} rows to {arguments.out}. {(~present).sum():,} had no image and took "
        "the prediction of the nearest frame in their video."
    )
