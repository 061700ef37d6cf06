"""The Python API, on which `twoaspect predict` itself is built. docs/predicting.md has examples."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from twoaspect_jax.data.images import as_face, as_rgb
from twoaspect_jax.errors import UserError
from twoaspect_jax.files import PathLike
from twoaspect_jax.inference import pipeline
from twoaspect_jax.inference.detection import DETECTION_SIZE, FaceDetector, whole_picture
from twoaspect_jax.inference.media import Clip, Picture, find_clips
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.results import Frame
from twoaspect_jax.inference.tracking import Tracker
from twoaspect_jax.labels import FRAME_RATE, LabelSet
from twoaspect_jax.model.network import stage_names
from twoaspect_jax.user_code import run_file
from twoaspect_jax.weights.loading import load_model


class UnreadInputs(UserError):
    """Raised after every frame that could be read."""


def load(
    *models: PathLike,
    aligned: bool = False,
    detector: PathLike | None = None,
    detection_size: int = DETECTION_SIZE,
    batch_size: int = 0,
    mirror: bool | None = None,
    precision: str | None = None,
    code: PathLike | Iterable[PathLike] = (),
) -> "Model":
    """Opens a workdir, a model folder or a Hugging Face id. Several are averaged.

    `aligned` takes every picture for a face crop, so that no detector is needed. Otherwise
    `detector` is a YuNet file, downloaded if not given. `mirror` and `precision` are by default
    those that each model was validated with. `code` is the Python file, or the files, that register
    the models' backbones, if they are your own.
    """
    if not models:
        raise UserError("Name a model: a workdir, a model folder or a Hugging Face id.")
    for file in [code] if isinstance(code, str | os.PathLike) else code:
        run_file(file)
    predictor = Predictor([load_model(model) for model in models], batch_size, mirror, precision)
    return Model(predictor, aligned, detector, detection_size)


class Model:
    """Finds the faces in files or arrays, follows them, and predicts. `load` makes one."""

    def __init__(
        self, predictor: Predictor, aligned: bool, detector: PathLike | None, detection_size: int
    ):
        self.predictor, self._aligned = predictor, aligned
        self._detect: pipeline.Detector = whole_picture
        if not aligned:
            self._detect = FaceDetector(Path(detector) if detector else None, detection_size)

    @property
    def label_set(self) -> LabelSet:
        return self.predictor.label_set

    def predict(self, path: PathLike, *, two_way: bool = True) -> Iterator[Frame]:
        """The frames of a video, a photo, or everything in a folder.

        Damaged files raise UserError at the end, after every frame that could be read.
        `two_way=False` keeps a two-way model to its forward pass, as a stream does.
        """
        return self.predict_clips(find_clips(Path(path), self._aligned), two_way=two_way)

    def predict_clips(
        self,
        clips: Iterable[Clip],
        *,
        two_way: bool = True,
        on_read: Callable[[], object] = lambda: None,
        stopped: Callable[[], bool] = lambda: False,
    ) -> Iterator[Frame]:
        """Once `stopped` says so, no more is read, and the frames under way are still given."""
        problems: list[str] = []

        def pictures(clip: Clip) -> Iterator[Picture]:
            for picture in clip.pictures(problems):
                if stopped():
                    return
                on_read()
                yield picture

        unread = takewhile(lambda _: not stopped(), clips)
        for photos, run in groupby(unread, lambda clip: clip.kind == "photo"):
            if photos:
                photo_pictures = chain.from_iterable(map(pictures, run))
                yield from pipeline.predict_photos(self.predictor, self._detect, photo_pictures)
            else:
                for clip in run:
                    yield from self._video(pictures(clip), two_way)
        if problems:
            raise UnreadInputs("\n".join(problems))

    def predict_image(self, image: np.ndarray) -> Frame:
        """One RGB array, as a photo: nothing is smoothed."""
        photo = Picture("", 0, None, as_rgb(image))
        (frame,) = pipeline.predict_photos(self._one_at_a_time, self._detect, [photo])
        return frame

    def predict_frames(
        self, images: Iterable[np.ndarray], fps: float = FRAME_RATE, *, two_way: bool = True
    ) -> Iterator[Frame]:
        """RGB arrays, as the frames of one video."""
        if _is_one_image(images):
            raise UserError("This array is a single image; give it to predict_image.")
        _check_rate(fps)
        pictures = (Picture("", i, i / fps, as_rgb(image)) for i, image in enumerate(images))
        return self._video(pictures, two_way)

    def stream(self, fps: float = FRAME_RATE) -> "Stream":
        """For live video. Each stream has its own faces and smoothing state."""
        _check_rate(fps)
        return Stream(self._one_at_a_time, self._detect, Tracker(self._aligned), fps)

    def crop_faces(self, image: np.ndarray) -> np.ndarray:
        """An RGB array's faces from left to right, aligned: uint8 [faces, 112, 112, 3]."""
        return pipeline.stack_faces(found.crop for found in self._detect(as_rgb(image)))

    def stages(self, faces: Iterable[np.ndarray], *names: str) -> dict[str, Any]:
        """What the network makes of aligned RGB faces, each alone and unsmoothed, by stage.

        docs/extending.md lists the stages. Without `names`, it gives all but the feature map.
        """
        if len(self.predictor.models) > 1:
            raise UserError("Stages belong to one model; load each of the ensemble alone.")
        if _is_one_image(faces):
            raise UserError("This array is a single image; give a list of faces.")
        known = [*stage_names(self.predictor.models[0].spec), "outputs"]
        if unknown := [name for name in names if name not in known]:
            raise UserError(f"This model has no stage {unknown[0]!r}; use {', '.join(known)}.")
        names = names or tuple(name for name in known if name != "feature_map")

        crops = pipeline.stack_faces(as_face(as_rgb(face)) for face in faces)
        found = self.predictor.stages(crops, sorted({*names, "logits"} - {"outputs"}))
        outputs = self.predictor.outputs(found["logits"][:, None])
        logits = np.where(np.isnan(outputs), np.nan, found["logits"])
        found["logits"], found["outputs"] = map(self.label_set.split_outputs, (logits, outputs))
        return {name: found[name] for name in names}

    def _video(self, pictures: Iterable[Picture], two_way: bool) -> Iterator[Frame]:
        tracker = Tracker(self._aligned)
        return pipeline.predict_video(self.predictor, self._detect, tracker, pictures, two_way)

    @cached_property
    def _one_at_a_time(self) -> Predictor:
        return self.predictor.with_batch_size(1)


class Stream:
    """Predicts a live video one frame at a time, and keeps each face's smoothing state."""

    def __init__(
        self, predictor: Predictor, detect: pipeline.Detector, tracker: Tracker, fps: float
    ):
        self._predictor, self._detect, self._tracker, self._fps = predictor, detect, tracker, fps
        self._smoother = pipeline.FaceSmoother(predictor)
        self._count, self._time = 0, -math.inf

    def push(self, image: np.ndarray, time: float | None = None) -> Frame:
        """Predicts the next RGB frame at once. `time` is in seconds; by default, 1 / fps later."""
        if time is None:
            time = self._time + 1 / self._fps if self._count else 0.0
        if not self._time <= time < math.inf:
            raise UserError(f"The time {time} does not follow the last frame's, {self._time}.")
        picture = Picture("", self._count, time, as_rgb(image))
        observation = pipeline.observe(picture, self._detect, self._tracker)
        (group,) = pipeline.with_logits(self._predictor, [observation])
        self._smoother.go_on(group)
        self._count, self._time = self._count + 1, time
        return pipeline.to_frame(self._predictor, group[0])


def _is_one_image(images: object) -> bool:
    return isinstance(images, np.ndarray) and images.ndim < 4 and images.shape[-1] <= 4


def _check_rate(fps: float) -> None:
    if not 0 < fps < math.inf:
        raise UserError(f"fps is {fps}; give the frames a second, above 0.")
