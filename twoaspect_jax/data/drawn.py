"""A data set of cartoon faces with s-Aff-Wild2's layout, gaps, imbalance and missing labels."""

import math
import shutil
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from twoaspect_jax.data.annotations import HEADER, format_row
from twoaspect_jax.data.cartoon import AU_NUMBERS, Person, draw_face, photograph
from twoaspect_jax.data.folder import ANNOTATION_FILES, IMAGE_FOLDER
from twoaspect_jax.files import cache_folder
from twoaspect_jax.labels import CHALLENGE
from twoaspect_jax.progress import progress_bar

VERSION = 2  # raise it when the drawings change, so that cached ones are not used
# A JPEG comment after the header, by which a drawn face is known wherever it is copied.
JFIF_END, COMMENT = 20, b"\xff\xfe\x00\x14Drawn by twoaspect"

# By expression: how common it is, its usual valence and arousal, and the AUs that go with it.
MOODS = (
    (9, (0.0, -0.3), ()),
    (2, (-0.5, 0.5), (4, 7, 23, 24)),
    (1, (-0.6, 0.1), (4, 10, 15)),
    (1, (-0.4, 0.7), (1, 2, 4, 26)),
    (6, (0.6, 0.3), (6, 7, 10, 12)),
    (3, (-0.5, -0.5), (1, 4, 15)),
    (2, (0.2, 0.7), (1, 2, 26)),
    (6, (0.2, 0.0), (7,)),
)
AU_BASE_RATES = np.array([0.12, 0.1, 0.1, 0.12, 0.2, 0.2, 0.12, 0.02, 0.02, 0.02, 0.7, 0.08])
LABELLED = {"va": 0.75, "expression": 0.7, "au": 0.7}  # of videos; 37% have all three
LABEL_VA = CHALLENGE.label_slices["va"]


def drawn_folder(people: int) -> Path:
    """The data set with this many training people, drawn into the cache on first use."""
    folder = cache_folder("drawn") / f"v{VERSION}-{people}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            write_dataset(draft, people)
            draft.rename(folder)
    return folder


def is_drawn(file: Path) -> bool:
    with file.open("rb") as content:
        return content.read(JFIF_END + len(COMMENT)).endswith(COMMENT)


def write_dataset(root: Path, people: int) -> None:
    """One video a person. Validation has a third as many people, and none of the same."""
    counts = {"training": people, "validation": math.ceil(people / 3)}
    for number, (split, count) in enumerate(counts.items()):
        lines = [HEADER]
        for person in progress_bar(f"Drawing the {split} faces", "people", range(count)):
            rng = np.random.default_rng((number, person))
            lines += _write_video(root / IMAGE_FOLDER / f"{split}-{person}", rng)
        (root / ANNOTATION_FILES[split][0]).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _write_video(folder: Path, rng: np.random.Generator) -> list[str]:
    folder.mkdir(parents=True)
    rows = int(np.ceil(rng.gamma(3, 16)))
    gaps = np.rint(rng.lognormal(np.log(4), 1.13, rows)).clip(1, 543)  # median 4, a tenth over 17
    labels, person = _labels(gaps, rng), Person.random(rng)
    poses, hands = _drift(gaps, 40, 6, rng), _drift(gaps, 8, 1, rng)[:, 0]
    shown = labels.copy()
    shown[:, LABEL_VA] += rng.normal(0, 0.15, (rows, 2))  # one frame never tells the whole mood
    for task, chance in LABELLED.items():
        if rng.random() > chance:
            labels[:, CHALLENGE.label_slices[task]] = np.nan
    lines = []
    for row, frame in enumerate(np.cumsum(gaps).astype(int)):
        face = draw_face(person, shown[row], strength=rng.beta(1.5, 0.8))
        hand = rng.uniform(0.2, 0.8) if hands[row] > 1.5 else None
        face = photograph(face, poses[row], hand, person.skin)
        _, encoded = cv2.imencode(".jpg", face[..., ::-1])
        jpeg = encoded.tobytes()
        (folder / f"{frame:05d}.jpg").write_bytes(jpeg[:JFIF_END] + COMMENT + jpeg[JFIF_END:])
        line = ",".join(format_row(f"{folder.name}/{frame:05d}.jpg", labels[row].round(3)))
        lines += [line] * (2 if rng.random() < 0.008 else 1)
    return lines


def _labels(gaps: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Expressions hold for hundreds of frames, valence and arousal drift, and AUs flicker."""
    odds = np.array([mood[0] for mood in MOODS])
    labels = np.empty((len(gaps), 15))
    labels[:, LABEL_VA] = 0.25 * _drift(gaps, 300, 2, rng)
    expression, aus = 0, np.zeros(len(AU_NUMBERS))
    for row, gap in enumerate(gaps):
        if row == 0 or rng.random() > np.exp(-gap / 600):
            expression = rng.choice(len(MOODS), p=odds / odds.sum())
        _, usual_va, usual_aus = MOODS[expression]
        rates = np.where(np.isin(AU_NUMBERS, usual_aus), 0.55, AU_BASE_RATES)
        redrawn = (row == 0) | (rng.random(len(aus)) > np.exp(-gap / 16))
        aus = np.where(redrawn, rng.random(len(aus)) < rates, aus)
        labels[row] = *(labels[row, LABEL_VA] + usual_va).clip(-1, 1), expression, *aus
    return labels


def _drift(gaps: np.ndarray, span: float, width: int, rng: np.random.Generator) -> np.ndarray:
    """[rows, width] of unit variance that forgets its past over `span` frames."""
    values = rng.standard_normal((len(gaps), width))
    for row in range(1, len(gaps)):
        keep = np.exp(-gaps[row] / span)
        values[row] = keep * values[row - 1] + np.sqrt(1 - keep**2) * values[row]
    return values
