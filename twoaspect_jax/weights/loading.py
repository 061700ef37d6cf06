"""Opens weights by name: a workdir, a model folder, a PyTorch file or a Hugging Face id."""

import mimetypes
from pathlib import Path

from twoaspect_jax.errors import UserError
from twoaspect_jax.files import PathLike
from twoaspect_jax.weights import hub
from twoaspect_jax.weights.convert import convert
from twoaspect_jax.weights.saved import CONFIG, TENSORS, SavedModel, read_json, read_model_folder
from twoaspect_jax.weights.state_dict import read_state_dict

RUN_RECORD = "run.json"  # what makes a folder a workdir


def load_weights(name: PathLike) -> SavedModel:
    """A whole model or a backbone. A workdir gives its best checkpoint."""
    path = Path(name).expanduser()
    if not path.exists() and hub.is_hub_id(str(name)):
        for part in (CONFIG, TENSORS):
            path = hub.download(str(name), part, "give a local folder or file in its place").parent
    if (path / RUN_RECORD).is_file():
        from twoaspect_jax.weights import checkpoints  # Orbax is slow to import

        read_json(path / RUN_RECORD)
        step = checkpoints.best_step(path)
        return checkpoints.read_checkpoint(path, step, with_training=False).model
    if (path / CONFIG).is_file() and "format_version" in read_json(path / CONFIG):
        return read_model_folder(path)
    file = path / TENSORS if path.is_dir() else path
    if not file.is_file():
        raise UserError(
            f"{name} is not a model; name a workdir, a folder with {CONFIG} and {TENSORS}, "
            "or a Hugging Face id."
        )
    return convert(read_state_dict(file), file)


def load_model(name: PathLike) -> SavedModel:
    model = load_weights(name)
    if not model.whole:
        raise UserError(f"{name} holds only a backbone; train from it with --config.model.weights.")
    return model


def names_a_model(name: str) -> bool:
    """Tells a MODEL argument from a video, a photo or a folder of them."""
    path = Path(name)
    if path.exists():
        return (path / RUN_RECORD).is_file() or (path / TENSORS).is_file()
    return hub.is_hub_id(name) and mimetypes.guess_type(name)[0] is None
