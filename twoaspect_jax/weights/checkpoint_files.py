"""One checkpoint's folder: its Orbax items, and the evidence of whether they are whole.

Items are plain NumPy arrays that one host writes, so any number of devices or hosts can read them.
"""

import json
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import flags

from twoaspect_jax.buckets import in_bucket
from twoaspect_jax.files import plain_path
from twoaspect_jax.model.assembly import Weights

RECORD, INVENTORY = "record.json", "files.json"


def read_record(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "record" / RECORD).read_bytes())


def read_items(folder: Path, items: list[str]) -> dict[str, Weights]:
    checksums, arrays = read_record(folder)["checksums"], {}
    for item in items:
        reader = ocp.Checkpointer(_array_handler(), multiprocessing_options=_first_host_alone())
        with _with_index(plain_path(folder) / item) as source:
            arrays[item] = from_disk_names(reader.restore(source))
        if checksum(arrays[item]) != checksums[item]:
            raise ValueError("its checksum differs")
    return arrays


def writer() -> ocp.Checkpointer:
    alone, registry = _first_host_alone(), ocp.DefaultCheckpointHandlerRegistry()
    registry.add(None, ocp.args.PyTreeSave, _array_handler())
    registry.add(
        None, ocp.args.JsonSave, ocp.JsonCheckpointHandler(RECORD, multiprocessing_options=alone)
    )
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(alone), handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def take_inventory(folder: Path) -> dict[str, int]:
    """Each file's CRC-32, by its path in the folder."""
    inventory: dict[str, int] = {}
    for entry in folder.iterdir():
        if entry.is_dir():
            inventory |= {f"{entry.name}/{k}": crc for k, crc in take_inventory(entry).items()}
        elif entry.name != INVENTORY:
            inventory[entry.name] = zlib.crc32(entry.read_bytes())
    return inventory


def is_as_written(folder: Path) -> bool:
    """False also where no inventory tells. Raises OSError for a file that cannot be opened."""
    found = take_inventory(folder)
    try:
        return json.loads((folder / INVENTORY).read_bytes()).items() <= found.items()
    except (FileNotFoundError, ValueError):
        return False


def to_disk_names(arrays: Weights) -> Weights:
    """Orbax makes a path of each name, so on disk a dash stands for the slash."""
    named = {}
    for name, array in arrays.items():
        named[quote(name).replace("-", "%2D").replace("/", "-")] = np.asarray(array)
    return named


def from_disk_names(arrays: Weights) -> Weights:
    return {unquote(name.replace("-", "/")): np.asarray(array) for name, array in arrays.items()}


def checksum(arrays: Weights) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(np.asarray(arrays[name]).tobytes(), total)
    return total


@contextmanager
def _with_index(item: Path) -> Iterator[Path]:
    """Format 1 lacks the item's own index under a path with brackets. The host's is whole."""
    if in_bucket(item) or (item / "manifest.ocdbt").exists():
        yield item
        return
    with tempfile.TemporaryDirectory() as view:
        entries = {e.name: e for e in (*item.iterdir(), *(item / "ocdbt.process_0").iterdir())}
        for name, entry in entries.items():
            Path(view, name).symlink_to(entry)
        yield Path(view)


def _first_host_alone() -> Any:
    if jax.distributed.is_initialized():
        # Orbax would number hosts by jax.process_index(), and meet them by the launcher's numbers.
        flags.FLAGS["experimental_orbax_use_distributed_process_id"].value = True
        flags.FLAGS.mark_as_parsed()
    return ocp.options.MultiprocessingOptions(active_processes={0}, barrier_sync_key_prefix="0")


def _array_handler() -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=_first_host_alone())
