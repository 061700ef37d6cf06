"""Opens weights by name: a workdir, a model folder, a PyTorch file or a Hugging Face id."""

import mimetypes
from pathlib import Path, PurePosixPath
from typing import Any

from twoaspect_jax.buckets import in_bucket, locate
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import PathLike
from twoaspect_jax.versions import read_json
from twoaspect_jax.weights import hub, named
from twoaspect_jax.weights.convert import convert_file
from twoaspect_jax.weights.saved import CONFIG, TENSORS, SavedModel, read_model_folder
from twoaspect_jax.weights.sidecars import TRANSFORMERS, sidecar_names
from twoaspect_jax.workdir import RUN_RECORD, read_run_record


def load_weights(name: PathLike, **told: Any) -> SavedModel:
    """A whole model or a backbone. A workdir gives its best checkpoint.

    `told` goes to convert_file, for a PyTorch file.
    """
    if named.is_named(name):
        return named.load_named()
    path = _download(str(name)) if hub.is_hub_id(str(name)) else locate(name)
    if (path / RUN_RECORD).exists():
        from twoaspect_jax.weights import checkpoints  # Orbax is slow to import

        read_run_record(path)
        step = checkpoints.best_step(path)
        return checkpoints.read_checkpoint(path, step, with_training=False).model
    if in_bucket(path):
        raise UserError(f"{name} has no {RUN_RECORD}; name a workdir, or copy the model here.")
    if (path / CONFIG).is_file() and "format_version" in read_json(path / CONFIG):
        return read_model_folder(path)
    file = path / TENSORS if path.is_dir() else path
    if not file.is_file():
        raise UserError(
            f"{name} is not a model; name {named.EMOTIEFF}, a workdir, a folder with {CONFIG} and "
            f"{TENSORS}, or a Hugging Face id, as {hub.SCHEME}OWNER/NAME."
        )
    return convert_file(file, **told)


def _download(hub_id: str) -> Path:
    """A repository's model, or the one file that the id names."""
    hint = "give a local folder or file in its place"
    repository, filename = hub.split_id(hub_id)
    if filename:
        file = PurePosixPath(filename)
        beside = [str(file.with_name(name)) for name in sidecar_names(file.name)]
        return hub.download_folder(repository, [filename], hint, beside) / filename
    folder = hub.download_folder(repository, [CONFIG, TENSORS], hint)
    if "model_type" in read_json(folder / CONFIG) and not hub.is_usual(repository):
        return hub.download_folder(repository, [CONFIG], hint, [TRANSFORMERS])
    return folder


def load_model(name: PathLike) -> SavedModel:
    model = load_weights(name)
    if not model.whole:
        raise UserError(f"{name} holds only a backbone; train from it with --config.model.weights.")
    return model


def names_a_model(name: str) -> bool:
    """Tells a MODEL argument from a video, a photo or a folder of them."""
    if in_bucket(name) or name.startswith(hub.SCHEME) or named.is_named(name):
        return True
    path = Path(name)
    if path.exists():
        return (path / RUN_RECORD).is_file() or (path / TENSORS).is_file()
    return hub.is_hub_id(name) and mimetypes.guess_type(name)[0] is None
