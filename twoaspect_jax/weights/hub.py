"""Downloads from Hugging Face."""

import difflib
import hashlib
import json
import logging
import re
from pathlib import Path

import safetensors

from twoaspect_jax.errors import UserError, one_line

log = logging.getLogger(__name__)

SCHEME = "hf://"
HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@[\w.-]+)?")
COMMIT = re.compile(r"[0-9a-f]{40}")
# The commits that were tested, so that a later upload cannot change a run.
REVISIONS = {
    "timm/inception_v3.tv_in1k": "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
}
USUAL_FOLDERS = (
    *("runs", "workdirs", "checkpoints", "experiments", "logs", "out", "outputs", "results"),
    *("models", "weights", "exports", "data", "videos", "photos", "images", "tmp"),
)
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def is_hub_id(name: str) -> bool:
    """hf://OWNER/NAME always is. Without hf://, a mistyped path must not be sent anywhere."""
    if name.startswith(SCHEME):
        return True
    match = HUB_ID.fullmatch(name)
    if not match or Path(name).exists():
        return False
    if name.partition("@")[0] in REVISIONS:
        return True
    folders = [*USUAL_FOLDERS, *(path.name.lower() for path in Path().iterdir() if path.is_dir())]
    return not difflib.get_close_matches(match["owner"].lower(), folders, cutoff=0.75)


def download_folder(hub_id: str, filenames: tuple[str, ...], mend: str) -> Path:
    """The cache's folder, with these files of one commit. The id may end in @REVISION."""
    repository, _, revision = hub_id.removeprefix(SCHEME).partition("@")
    for filename in filenames:
        folder = download(repository, filename, mend, revision).parent
        if COMMIT.fullmatch(folder.name):
            revision = folder.name
    return folder


def download(
    repository: str, filename: str, mend: str, revision: str = "", sha256: str = ""
) -> Path:
    """The client caches the file. A cached copy that has gone bad is replaced."""
    revision = revision or REVISIONS.get(repository, "main")
    path = _fetch(repository, filename, revision, mend, again=False)
    if not _is_whole(path, sha256):
        log.warning("%s is damaged; fetching it again.", path)
        path = _fetch(repository, filename, revision, mend, again=True)
        if not _is_whole(path, sha256):
            raise UserError(
                f"{filename} of {repository} arrived damaged, or without the expected SHA-256. "
                f"Run the command again, or {mend}."
            )
    return path


def _fetch(repository: str, filename: str, revision: str, mend: str, again: bool) -> Path:
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.hf_hub_download(
                repository, filename, revision=revision, force_download=again
            )
        )
    except Exception as error:  # the client passes on its HTTP library's errors
        cause, advice = _explain(error, repository)
        raise UserError(
            f"{filename} of {repository} could not be downloaded from Hugging Face: "
            f"{one_line(cause)}\n{advice}; or {mend}."
        ) from None


def _explain(error: BaseException, repository: str) -> tuple[BaseException, str]:
    from huggingface_hub import errors

    if isinstance(error, ValueError | errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # the wrapper says only that the file is not in the cache
    if isinstance(error, errors.GatedRepoError):
        return error, f"Accept its terms at https://huggingface.co/{repository}, then {LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return error, f"Check the name. If the model is private, {LOG_IN}"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 401:
        return error, f"To get access, {LOG_IN}"
    return error, "Mend that and run the command again"


def _is_whole(path: Path, sha256: str) -> bool:
    """The cache links to a file that is named by its checksum: SHA-256, or Git's if it is small."""
    wanted = sha256 or (path.readlink().name if path.is_symlink() else "")
    if len(wanted) == 64:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == wanted
    if COMMIT.fullmatch(wanted):
        content = path.read_bytes()
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == wanted
    try:  # on a disk without links, all that is known is the format
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        else:
            safetensors.safe_open(path, "numpy")
    except (ValueError, safetensors.SafetensorError):
        return False
    return True
