"""Downloads from Hugging Face: the package's only network calls."""

import re
from pathlib import Path

from twoaspect_jax.errors import UserError


def is_hub_id(name: str) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: a mistyped path is not sent anywhere."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def download(repository: str, filename: str, mend: str) -> Path:
    """The client caches the file, and moves it into place only once it is whole."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except Exception as error:  # the client passes on its HTTP library's errors
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{filename} of {repository} could not be downloaded from Hugging Face: {cause}\n"
            f"Check the name and the network and run the command again, or {mend}."
        ) from None
