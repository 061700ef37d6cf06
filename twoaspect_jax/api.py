"""The Python API, on which `twoaspect predict` itself is built. docs/predicting.md has examples."""

import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from twoaspect_jax.data.drawn import is_drawn
from twoaspect_jax.data.images import as_face, as_rgb
from twoaspect_jax.errors import UserError, some_of
from twoaspect_jax.files import PathLike
from twoaspect_jax.inference import pipeline
from twoaspect_jax.inference.detection import FaceFinder
from twoaspect_jax.inference.media import Clip, Picture, find_clips
from twoaspect_jax.inference.predictor import Predictor
from twoaspect_jax.inference.results import Frame, csv_columns, write_frame
from twoaspect_jax.inference.sampling import check_rate, sampled_pictures
from twoaspect_jax.inference.stream import Stream
from twoaspect_jax.inference.watching import CropWatcher, FaceWatcher, Watcher
from twoaspect_jax.inference.yunet import YuNet
from twoaspect_jax.labels import FRAME_RATE, LabelSet
from twoaspect_jax.model.network import stage_names
from twoaspect_jax.spreadsheets import write_row
from twoaspect_jax.user_code import run_file
from twoaspect_jax.weights.loading import load_model
from twoaspect_jax.weights.named import EMOTIEFF

if TYPE_CHECKING:  # it is slow to import
    import pandas as pd

log = logging.getLogger(__name__)


class UnreadInputs(UserError):
    """Raised after every frame that could be read."""

    table: "pd.DataFrame | None" = None  # from Model.table, the rows of those frames


def load(
    *models: PathLike,
    aligned: bool = False,
    detector: PathLike | None = None,
    detection_size: int = 0,
    batch_size: int = 0,
    mirror: bool | None = None,
    precision: str | None = None,
    code: PathLike | Iterable[PathLike] = (),
    force: bool = False,
) -> "Model":
    """Opens "emotieff-b0", a workdir, a model folder or a Hugging Face id. Several are averaged.

    `aligned` takes every picture for a face crop, so that no detector is needed. Otherwise
    `detector` is a YuNet file, downloaded if not given. `mirror` and `precision` are by default
    those that each model was validated with. `code` is the Python file, or the files, that register
    the models' backbones, if they are your own. `force` lets a model that knows only drawn faces
    see others.
    """
    if not models:
        raise UserError(
            f"Name a model: {EMOTIEFF}, a workdir, a model folder or a Hugging Face id."
        )
    for file in [code] if isinstance(code, str | os.PathLike) else code:
        run_file(file)
    predictor = Predictor([load_model(model) for model in models], batch_size, mirror, precision)
    return Model(predictor, aligned, detector, detection_size, force)


class Model:
    """Finds the faces in files or arrays, follows them, and predicts. `load` makes one."""

    def __init__(
        self,
        predictor: Predictor,
        aligned: bool,
        detector: PathLike | None,
        detection_size: int,
        force: bool,
    ):
        # A learnt initial state would look like an expression's onset at the start of every track.
        self.predictor = predictor if aligned else predictor.without_initial_state()
        self._aligned, self._detection_size = aligned, detection_size
        self._detector = Path(detector) if detector else None
        self._drawn_only = not force and any(model.drawn for model in predictor.models)
        self._side = predictor.models[0].crop_side
        self._box_side = self._side if predictor.models[0].crop == "box" else 0
        if not aligned and not self._drawn_only:  # a refusal needs no download
            self._watcher()

    @property
    def label_set(self) -> LabelSet:
        return self.predictor.label_set

    def predict(
        self,
        path: PathLike,
        *,
        two_way: bool = True,
        fps: float | None = None,
        smoothing: bool = True,
    ) -> Iterator[Frame]:
        """The frames of a video, a photo, or everything in a folder; with `fps`, only so many.

        Damaged files raise UserError at the end, after every frame that could be read.
        `two_way=False` keeps a two-way model to its forward pass, as a stream does.
        """
        if fps is not None:
            check_rate(fps)
        clips = find_clips(Path(path).expanduser(), self._aligned)
        self.check_suits(clips)
        return self.predict_clips(clips, two_way=two_way, fps=fps, smoothing=smoothing)

    def table(self, path: PathLike, **options: Any) -> "pd.DataFrame":
        """What `twoaspect predict` writes, with the options of `predict`."""
        from twoaspect_jax.inference.summary import read_table

        text = io.StringIO(newline="")
        write_row(text, csv_columns(self.label_set))
        try:
            for frame in self.predict(path, **options):
                write_frame(text, self.label_set, frame)
        except UnreadInputs as error:
            error.table = read_table(text)
            raise
        return read_table(text)

    def summary(self, table: "pd.DataFrame") -> "pd.DataFrame":
        """A row for each person in each video of a table, or of any stretch of its time."""
        from twoaspect_jax.inference.summary import summarise

        thresholds = dict(zip(self.label_set.action_units, self.predictor.thresholds, strict=True))
        return summarise(table, self.label_set, thresholds, self._aligned)

    def check_suits(self, clips: Iterable[Clip] | None = None) -> None:
        """Without `clips`, for arrays, of which nothing is known."""
        files = (file for clip in clips or () for file in clip.files)
        if self._drawn_only and (clips is None or not all(map(is_drawn, files))):
            raise UserError(
                "This model knows only drawn faces, so its numbers for real ones would mean "
                f"nothing. Use {EMOTIEFF} as the model, which was trained on real faces. To run "
                "this one all the same, add --force, or force=True in Python."
            )

    def predict_clips(
        self,
        clips: Iterable[Clip],
        *,
        two_way: bool = True,
        fps: float | None = None,
        smoothing: bool = True,
        on_read: Callable[[], object] = lambda: None,
        stopped: Callable[[], bool] = lambda: False,
    ) -> Iterator[Frame]:
        """Once `stopped` says so, no more is read, and the frames under way are still given."""
        problems: list[str] = []

        def observe(clip: Clip) -> Iterator[pipeline.Observation]:
            watcher = self._watcher()
            pictures = sampled_pictures(clip, problems, fps, not self._aligned, on_read)
            for picture, due in takewhile(lambda _: not stopped(), pictures):
                if due:
                    yield pipeline.observe(picture, watcher)
                else:
                    watcher.glance(picture)

        unread = takewhile(lambda _: not stopped(), clips)
        for photos, run in groupby(unread, lambda clip: clip.kind == "photo"):
            if photos:  # they share batches, and nothing else
                observations = chain.from_iterable(map(observe, run))
                yield from _noting_faceless(
                    pipeline.predict_unsmoothed(self.predictor, observations)
                )
                continue
            for clip in run:
                yield from _noting_faceless(self._video(observe(clip), two_way, smoothing, fps))
        if problems:
            raise UnreadInputs("\n".join(problems))

    def predict_image(self, image: np.ndarray) -> Frame:
        """One RGB array, as a photo: nothing is smoothed."""
        self.check_suits()
        photo = pipeline.observe(Picture("", 0, None, as_rgb(image)), self._watcher())
        (frame,) = pipeline.predict_unsmoothed(self._one_at_a_time, [photo])
        return frame

    def predict_frames(
        self,
        images: Iterable[np.ndarray],
        fps: float = FRAME_RATE,
        *,
        two_way: bool = True,
        smoothing: bool = True,
    ) -> Iterator[Frame]:
        """RGB arrays, as the frames of one video, of which there are `fps` a second."""
        if _is_one_image(images):
            raise UserError("This array is a single image; give it to predict_image.")
        check_rate(fps)
        self.check_suits()
        pictures = (Picture("", i, i / fps, as_rgb(image)) for i, image in enumerate(images))
        watcher = self._watcher()
        observations = (pipeline.observe(picture, watcher) for picture in pictures)
        return self._video(observations, two_way, smoothing)

    def stream(self, fps: float = FRAME_RATE) -> Stream:
        """For live video. Each stream has its own faces and smoothing state."""
        check_rate(fps)
        self.check_suits()
        return Stream(self._one_at_a_time, self._watcher(), fps)

    def crop_faces(self, image: np.ndarray) -> np.ndarray:
        """An RGB array's faces from left to right, as the model takes them: uint8 squares."""
        _, crops = self._watcher().watch(Picture("", 0, None, as_rgb(image)))
        return pipeline.stack_faces(crops)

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

        crops = pipeline.stack_faces([as_face(as_rgb(face), self._side) for face in faces])
        found = self.predictor.stages(crops, sorted({*names, "logits"} - {"outputs"}))
        outputs = self.predictor.outputs(found["logits"][:, None])
        logits = np.where(np.isnan(outputs), np.nan, found["logits"])
        found["logits"], found["outputs"] = map(self.label_set.split_outputs, (logits, outputs))
        return {name: found[name] for name in names}

    def _watcher(self) -> Watcher:
        if self._aligned:
            return CropWatcher(self._side)
        return FaceWatcher(FaceFinder(self._yunet, self._detection_size), self._box_side)

    def _video(
        self,
        observations: Iterator[pipeline.Observation],
        two_way: bool,
        smoothing: bool,
        fps: float | None = None,
    ) -> Iterator[Frame]:
        if not smoothing:
            return pipeline.predict_unsmoothed(self.predictor, observations)
        predictor = self._by_the_clock if fps else self.predictor
        return pipeline.predict_smoothed(predictor, observations, two_way)

    @cached_property
    def _yunet(self) -> YuNet:
        return YuNet(self._detector)

    @cached_property
    def _by_the_clock(self) -> Predictor:
        return self.predictor.by_the_clock()

    @cached_property
    def _one_at_a_time(self) -> Predictor:
        return self.predictor.with_batch_size(1)


def _is_one_image(images: object) -> bool:
    return isinstance(images, np.ndarray) and images.ndim < 4 and images.shape[-1] <= 4


def _noting_faceless(frames: Iterable[Frame]) -> Iterator[Frame]:
    has_face: dict[str, bool] = {}
    for frame in frames:
        has_face[frame.source] = has_face.get(frame.source, False) or bool(frame.faces)
        yield frame
    if faceless := [source for source, found in has_face.items() if not found]:
        log.warning(
            "No face was found in %s. For very small faces, raise --detection-size; for face "
            "crops, give --aligned.",
            some_of(faceless),
        )
