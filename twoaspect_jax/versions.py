"""The format version that model folders and workdirs carry; see docs/formats.md."""

import json
from pathlib import Path
from typing import Any

from twoaspect_jax.errors import UserError

FORMAT_VERSION = 2


def read_json(path: Path) -> dict[str, Any]:
    """One of this package's JSON files; refused if a later release wrote it."""
    try:
        content = dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (RecursionError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}); restore it.") from None
    version = content.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int):
        raise UserError(f"{path} is damaged (format_version is {version!r}); restore it.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade twoaspect-jax."
        )
    return content
