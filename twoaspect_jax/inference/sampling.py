"""Which frames of a video are predicted, where not all are."""

import math
from collections.abc import Callable, Iterator

from twoaspect_jax.errors import UserError
from twoaspect_jax.inference.media import Clip, Picture
from twoaspect_jax.labels import FRAME_RATE

TRACKING_FPS = 10  # with fewer frames, a person's look can change too much between two
EARLY = 0.002  # seconds, by which a file may have rounded a frame's time down


def check_rate(fps: float) -> None:
    if not 0 < fps < math.inf:
        raise UserError(f"fps is {fps}; give the frames a second, above 0.")


def sampler(fps: float | None) -> Callable[[float], bool]:
    """Tells by their clocks, in order, the first frame of each 1 / fps seconds. None takes all."""
    last = -1

    def is_due(clock: float) -> bool:
        nonlocal last
        slot = math.floor((clock / FRAME_RATE + EARLY) * fps) if fps else last + 1
        due, last = slot > last, slot
        return due

    return is_due


def sampled_pictures(
    clip: Clip,
    problems: list[str],
    fps: float | None,
    tracked: bool,
    on_read: Callable[[], object] = lambda: None,
) -> Iterator[tuple[Picture, bool]]:
    """Each with whether it is due. If faces are `tracked`, enough others come for that."""
    is_due, is_tracked, due = sampler(fps), sampler(TRACKING_FPS), False

    def wanted(clock: float) -> bool:
        nonlocal due
        on_read()
        due, between = is_due(clock), is_tracked(clock)
        return due or (tracked and between and (fps or math.inf) < TRACKING_FPS)

    return ((picture, due) for picture in clip.pictures(problems, wanted))
