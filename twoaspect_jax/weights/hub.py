"""Downloads from Hugging Face."""

import difflib
import hashlib
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors

from twoaspect_jax.errors import UserError, one_line
from twoaspect_jax.model.backbones import all_backbones

log = logging.getLogger(__name__)

SCHEME = "hf://"
HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(@[\w.-]+)?")
COMMIT = re.compile(r"[0-9a-f]{40}")
USUAL_FOLDERS = (
    *("runs", "workdirs", "checkpoints", "experiments", "logs", "out", "outputs", "results"),
    *("models", "weights", "exports", "data", "videos", "photos", "images", "tmp"),
)
LONGEST_WAIT_SECONDS = 24 * 3600
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class NoSuchFile(UserError):
    """The hub answered, and the repository lacks it."""


def default_revisions() -> dict[str, str]:
    """The backbones' repositories, each with the commit that was tested, if its entry pins one."""
    revisions = {}
    for backbone in all_backbones().values():
        if backbone.weights and backbone.weights.startswith(SCHEME):
            repository, _, revision = backbone.weights.removeprefix(SCHEME).partition("@")
            revisions[repository] = revision
    return revisions


def is_hub_id(name: str) -> bool:
    """hf://OWNER/NAME always is. Without hf://, a mistyped path must not be sent anywhere."""
    if name.startswith(SCHEME):
        return True
    match = HUB_ID.fullmatch(name)
    if not match or Path(name).exists():
        return False
    if is_usual(name):
        return True
    folders = [*USUAL_FOLDERS, *(path.name.lower() for path in Path().iterdir() if path.is_dir())]
    return not difflib.get_close_matches(match["owner"].lower(), folders, cutoff=0.75)


def is_usual(hub_id: str) -> bool:
    """Whether it is a backbone's default, whose entry says all that there is to know."""
    return hub_id.removeprefix(SCHEME).partition("@")[0] in default_revisions()


def split_id(hub_id: str) -> tuple[str, str]:
    """OWNER/NAME[@REVISION], and the path of a file in it, or ""."""
    parts = hub_id.removeprefix(SCHEME).split("/")
    if "@refs" in hub_id:  # as in @refs/pr/1
        return "/".join(parts[:4]), "/".join(parts[4:])
    return "/".join(parts[:2]), "/".join(parts[2:])


def download_folder(
    hub_id: str, filenames: Sequence[str], hint: str, if_present: Sequence[str] = ()
) -> Path:
    """The cache's folder, with these files of one commit. The id may end in @REVISION."""
    repository, _, revision = hub_id.removeprefix(SCHEME).partition("@")
    for filename in filenames:
        folder = download(repository, filename, hint, revision).parents[filename.count("/")]
        if COMMIT.fullmatch(folder.name):
            revision = folder.name
    for filename in if_present:
        with suppress(NoSuchFile):
            download(repository, filename, hint, revision)
    return folder


def download(
    repository: str, filename: str, hint: str, revision: str = "", sha256: str = ""
) -> Path:
    """The client caches the file. A cached copy that has gone bad is replaced."""
    revision = revision or default_revisions().get(repository) or "main"
    path = _fetch(repository, filename, revision, hint, again=False)
    if not _is_whole(path, sha256):
        log.warning("%s is damaged; fetching it again.", path)
        path = _fetch(repository, filename, revision, hint, again=True)
        if not _is_whole(path, sha256):
            raise UserError(
                f"{filename} of {repository} arrived damaged, or without the expected SHA-256. "
                f"Run the command again, or {hint}."
            )
    return path


def _fetch(repository: str, filename: str, revision: str, hint: str, again: bool) -> Path:
    import huggingface_hub
    from huggingface_hub import constants

    # Users of mirrors may set it to decades, which overflows in the client's HTTP library.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_SECONDS)
    try:
        return Path(
            huggingface_hub.hf_hub_download(
                repository, filename, revision=revision, force_download=again
            )
        )
    except Exception as error:  # the client passes on its HTTP library's errors
        cause, advice = _explain(error, repository)
        absent = isinstance(error, huggingface_hub.errors.RemoteEntryNotFoundError)
        raise (NoSuchFile if absent else UserError)(
            f"{filename} of {repository} could not be downloaded from Hugging Face: "
            f"{one_line(cause)}\n{advice}; or {hint}."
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
    return error, "Fix that and run the command again"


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
        elif path.suffix == ".safetensors":
            safetensors.safe_open(path, "numpy")
    except (ValueError, safetensors.SafetensorError):
        return False
    return True
