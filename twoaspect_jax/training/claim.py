"""Makes sure that one run, and no other, writes a workdir, and that it overwrites nothing."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from twoaspect_jax.buckets import in_bucket, resolved
from twoaspect_jax.errors import UserError
from twoaspect_jax.training import hosts
from twoaspect_jax.training.checkpoint_writer import check_storage
from twoaspect_jax.training.record import check_same_settings
from twoaspect_jax.weights import checkpoints
from twoaspect_jax.workdir import METRICS, PARAMETERS, RUN_RECORD, SUMMARY, read_run_record

log = logging.getLogger(__name__)


@contextmanager
def claim(workdir: Path, config: ConfigDict) -> Iterator[None]:
    """Holds the workdir for this run, once it is known to be fit for it."""
    root = Path(config.data.root).expanduser().resolve()
    if config.data.root and Path(resolved(workdir)).is_relative_to(root):
        raise UserError(f"{workdir} is inside the data folder; give a --workdir outside {root}.")
    _check_nothing_is_lost(workdir)
    with _lock(workdir):
        check_same_settings(workdir, config)
        check_storage(workdir)
        yield


def _check_nothing_is_lost(workdir: Path) -> None:
    """A new run must overwrite neither earlier results, nor files that merely share its names."""
    if (workdir / RUN_RECORD).exists():
        read_run_record(workdir)
        if (workdir / SUMMARY).exists() and not checkpoints.saved_steps(workdir):
            raise UserError(
                f"{workdir} holds a finished run's results but no checkpoint; restore its "
                f"{checkpoints.FOLDER} folder, or give another --workdir."
            )
        return
    for name in (METRICS, SUMMARY, PARAMETERS, checkpoints.FOLDER):
        if (workdir / name).exists():
            raise UserError(f"{workdir} holds {name} but no {RUN_RECORD}; give another --workdir.")


def _lock(workdir: Path) -> AbstractContextManager[Any]:
    """The system frees it however the process ends. A bucket has none; see check_not_taken_over."""
    if in_bucket(workdir):
        return nullcontext()
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(workdir / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another run is using {workdir}; stop it, or give another --workdir."
        ) from None


def check_leader_has_the_run(workdir: Path) -> None:
    """With a workdir on each host's own disk, an earlier launch may have had another leader."""
    steps_here = hosts.together(lambda: checkpoints.saved_steps(workdir))
    latest = hosts.gather(max(steps_here, default=0))
    leader = next(iter(latest))
    holder = max(latest, key=lambda host: latest[host])
    if holder != leader:
        raise UserError(
            f"{holder} has {workdir} up to step {latest[holder]}, but {leader} does not see that, "
            "and would train those steps again. Copy the folder there, or move it to storage that "
            "every host shares."
        )


def warn_unless_shared(workdir: Path) -> None:
    """If this leader is left out of a later launch, nothing there can tell that the run exists."""
    if not all(hosts.gather((workdir / RUN_RECORD).exists()).values()):
        log.warning(
            "%s is on the own disk of %s. The run resumes only with that machine as host 0; "
            "a shared folder or a gs:// workdir has no such limit.",
            workdir,
            hosts.name(),
        )


def check_not_taken_over(workdir: Path, record: dict[str, Any]) -> None:
    """Where no lock reaches, as in a bucket or between machines, the newer of two runs goes on."""
    if read_run_record(workdir)["launches"] != record["launches"]:
        raise UserError(f"Another run has started in {workdir}; this one stops without saving.")
