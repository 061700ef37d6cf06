"""Which overlay and which plot each input gets: the one that is named, or its own in a folder."""

import os
from collections import Counter
from itertools import takewhile
from pathlib import Path

from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.media import KNOWN_SUFFIXES, Clip
from twoaspect_jax.labels import LabelSet
from twoaspect_jax.reports.recording import Output

FILE_SUFFIXES = KNOWN_SUFFIXES | {".pdf", ".svg", ".csv"}


def plan_drawings(
    clips: list[Clip],
    label_set: LabelSet,
    overlay: Path | None,
    plot: Path | None,
    fps: float | None,
) -> dict[Clip, list[Output]]:
    drawings: dict[Clip, list[Output]] = {clip: [] for clip in clips}
    if not overlay and not plot:
        return drawings
    from twoaspect_jax.reports.overlay_file import overlay_output  # Matplotlib is slow to import
    from twoaspect_jax.reports.timeline_plot import timeline_output

    for path in filter(None, (overlay, plot)):
        if len(clips) > 1 and not _is_folder(path):
            raise UserError(
                f"{path} can show one video or photo, and there are {len(clips)}; name a folder."
            )
    for clip, name in zip(clips, _names(clips), strict=True):
        if overlay:
            own = overlay / f"{name}-overlay{'.jpg' if clip.is_still else '.mp4'}"
            path = own if _is_folder(overlay) else overlay
            drawings[clip].append(overlay_output(path, clip, label_set, fps))
        if plot and not (clip.is_still and _is_folder(plot)):
            path = plot / f"{name}-timeline.png" if _is_folder(plot) else plot
            drawings[clip].append(timeline_output(path, clip, label_set))
    return drawings


def _is_folder(path: Path) -> bool:
    return path.is_dir() or (not path.exists() and path.suffix.lower() not in FILE_SUFFIXES)


def _names(clips: list[Clip]) -> list[Path]:
    """Paths below the folder that holds them all. Endings stay only where they tell two apart."""
    sources = [clip.files[0].parent if clip.kind == "crops" else clip.files[0] for clip in clips]
    sources = [Path(os.path.normpath(source.absolute())) for source in sources]  # links stay
    levels = zip(*(source.parent.parts for source in sources), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    names = [Path(*source.parts[max(shared, 1) :]) for source in sources]
    stems = Counter(str(name.with_suffix("")).casefold() for name in names)
    return [
        name if stems[str(name.with_suffix("")).casefold()] > 1 else name.with_suffix("")
        for name in names
    ]
