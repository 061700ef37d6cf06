"""Progress on standard error: a bar on a terminal, and a line now and then anywhere else."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30
LINE = "{desc}: {n_fmt}/{total_fmt}{unit} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


def progress_bar(title: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """`options` are tqdm's."""
    if not sys.stderr.isatty():
        interval = SECONDS_BETWEEN_LINES
        options |= {"delay": interval, "mininterval": interval, "miniters": 1}
        options |= {"file": _Lines(), "bar_format": LINE, "position": 0}
    return tqdm(items, desc=title, unit=f" {unit}", **options)


class _Lines:
    """Takes what tqdm would draw over itself, and writes it as lines of a log."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass
