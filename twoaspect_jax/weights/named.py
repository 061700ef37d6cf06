"""The model that goes by a name. It is downloaded from its maker and converted on first use."""

import logging
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.files import cache_folder
from twoaspect_jax.weights.emotieff import convert_onnx
from twoaspect_jax.weights.saved import SavedModel, read_model_folder, write_model_folder

log = logging.getLogger(__name__)

EMOTIEFF = "emotieff-b0"
COMMIT = "f1df0e8548c666d268826e50b7de107fd5553e9d"
FILE = "enet_b0_8_va_mtl.onnx"
ADDRESS = (
    f"https://github.com/sb-ai-lab/EmotiEffLib/blob/{COMMIT}"
    f"/models/affectnet_emotions/onnx/{FILE}?raw=true"
)
TERMS = (
    f"{EMOTIEFF} is EmotiEffLib's enet_b0_8_va_mtl, by Andrey Savchenko. Its repository, "
    "github.com/sb-ai-lab/EmotiEffLib, is under Apache-2.0. It was trained on VGGFace2 and "
    "AffectNet, whose terms are reported to be non-commercial."
)
PATIENCE_SECONDS = 60


def is_named(name: object) -> bool:
    """A file or folder of that name comes first."""
    return str(name) == EMOTIEFF and not Path(EMOTIEFF).exists()


def load_named() -> SavedModel:
    log.warning(TERMS)  # a warning, so that Python's users see it too
    folder = cache_folder("models") / f"{EMOTIEFF}-{COMMIT[:8]}"
    with FileLock(f"{folder}.lock"):
        if folder.exists():
            try:
                return read_model_folder(folder)
            except (UserError, FileNotFoundError):
                log.warning("%s is damaged; fetching it again.", folder)
                shutil.rmtree(folder)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            Path(scratch, FILE).write_bytes(_download())
            model = convert_onnx(Path(scratch, FILE))
            write_model_folder(model, Path(scratch, "model"))
            Path(scratch, "model").rename(folder)
        return model


def _download() -> bytes:
    from huggingface_hub import get_session  # it follows proxy settings and HF_HUB_OFFLINE

    log.info("Downloading %s.", ADDRESS)
    try:
        response = get_session().get(ADDRESS, follow_redirects=True, timeout=PATIENCE_SECONDS)
        response.raise_for_status()
    except Exception as error:  # its HTTP library's
        raise UserError(
            f"{EMOTIEFF} could not be downloaded: {one_line(error)}\nRun the command again. Or "
            f"fetch {ADDRESS} yourself, run `twoaspect convert {FILE} --out DIR`, and give DIR "
            "as the model."
        ) from None
    return response.content
