"""Workdirs in Google Cloud Storage, which are named by their gs:// address."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from twoaspect_jax.errors import UserError, one_line

SCHEME = "gs://"


def in_bucket(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith(SCHEME)


def locate(name: str | os.PathLike[str]) -> Path:
    """A local path or, for a gs:// address, the kind that Orbax takes, with the same methods."""
    if in_bucket(name):
        return _bucket_path(os.fspath(name))
    if "://" in os.fspath(name):
        raise UserError(
            f"{name} is an address of an unknown kind; give a path or {SCHEME}BUCKET/DIR."
        )
    return Path(name).expanduser()


def resolved(path: Path) -> Path:
    """Its own resolve() would take an address for a relative path."""
    return path if in_bucket(path) else path.resolve()


def _bucket_path(address: str) -> Path:
    if not find_spec("gcsfs"):
        raise UserError(f"{address} needs the `gcs` extra; install it and try again.")
    import fsspec
    from etils import epath

    os.environ.setdefault("EPATH_USE_TF", "0")  # or it would load TensorFlow, where installed
    # Arrays are written by another library, which would leave remembered listings out of date.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    bucket = address.removeprefix(SCHEME).partition("/")[0]
    try:
        fsspec.filesystem("gcs").ls(bucket)
    except FileNotFoundError:
        raise UserError(f"There is no bucket {SCHEME}{bucket}; check its name.") from None
    except Exception as error:  # the client passes on those of its login and HTTP libraries
        raise UserError(
            f"{SCHEME}{bucket} cannot be read: {one_line(error)}\nCheck its name and your "
            "access. Outside Google Cloud, log in with `gcloud auth application-default login`."
        ) from None
    return cast(Path, epath.Path(address))
