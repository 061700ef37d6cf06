"""A table of predictions in pandas, and its summary: a row for each person in each video."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from twoaspect_jax.inference.results import csv_columns
from twoaspect_jax.labels import LabelSet
from twoaspect_jax.outputs import Kind, begins_with_line

CHUNK_ROWS = 50_000
AS_WRITTEN: dict[str, Any] = {
    "dtype": {"source": str, "face": "Int64", "expression": str},
    "keep_default_na": False,  # a class may be called None
    "na_values": [""],
}


def read_table(text: io.StringIO) -> pd.DataFrame:
    text.seek(0)
    return pd.read_csv(text, **AS_WRITTEN)


def whole_videos(path: Path, aligned: bool) -> Iterator[pd.DataFrame]:
    """A table's rows in parts that split no video, so that a whole study need not fit in memory."""
    rest = None
    with pd.read_csv(path, chunksize=CHUNK_ROWS, **AS_WRITTEN) as chunks:
        for chunk in chunks:
            table = pd.concat([rest, chunk])
            videos = _videos(table, aligned)
            unfinished = videos == videos.iloc[-1]
            rest = table[unfinished]
            if not unfinished.all():
                yield table[~unfinished]
    if rest is not None:
        yield rest


def summarise(
    table: pd.DataFrame, label_set: LabelSet, thresholds: Mapping[str, float], aligned: bool
) -> pd.DataFrame:
    """docs/predicting.md explains the columns."""
    table = table.assign(source=_videos(table, aligned)).reset_index(drop=True)
    frames = table.drop_duplicates(["source", "frame"])[["source", "frame", "time"]]
    # A frame lasts until the next, and the last as long as the one before it.
    seconds = -frames.groupby("source")["time"].diff(-1)
    frames["seconds"] = seconds.groupby(frames["source"]).ffill()
    table = table.merge(frames.drop(columns="time"), how="left", on=["source", "frame"])
    seen = table["face"].notna()
    table = table[seen | ~seen.groupby(table["source"]).transform("any")]
    table.loc[~seen[table.index], ["time", "seconds"]] = float("nan"), 0.0

    def by_person(values: pd.Series) -> Any:
        return values.groupby([table["source"], table["face"]], sort=False, dropna=False)

    def share(holds: pd.Series, known: pd.Series) -> pd.Series:
        return by_person(holds.astype(float).where(known.notna())).mean()

    columns = {
        "frames": by_person(table["face"]).count(),
        "seconds_seen": by_person(table["seconds"]).sum(min_count=1),
        "first_seen": by_person(table["time"]).min(),
        "last_seen": by_person(table["time"]).max(),
    }
    for name in label_set.output_names:
        values = by_person(table[name])
        columns |= {f"{name}_mean": values.mean(), f"{name}_sd": values.std()}
    probabilities = label_set.output_names[label_set.output_slices["expression"]]
    for name, column in zip(label_set.expressions, probabilities, strict=True):
        shown = table["expression"] == name
        columns[f"share_{column.removeprefix('p_')}"] = share(shown, table["expression"])
    for name in label_set.action_units:
        columns[f"{name}_share"] = share(table[name] > thresholds[name], table[name])
    return pd.DataFrame(columns).reset_index()


def summary_kind(label_set: LabelSet) -> Kind:
    empty = read_table(io.StringIO(",".join(csv_columns(label_set))))
    empty = empty.astype(dict.fromkeys(["time", *label_set.output_names], float))
    header = ",".join(summarise(empty, label_set, dict.fromkeys(label_set.action_units, 0), False))
    return Kind("a summary of these labels", lambda path: begins_with_line(path, header))


def _videos(table: pd.DataFrame, aligned: bool) -> pd.Series:
    """A folder of crops is one video."""
    sources = table["source"]
    if not aligned:
        return sources
    return sources.where(table["time"].notna(), sources.map(lambda name: str(Path(name).parent)))
