"""Videos, photos and folders, through the command and through the Python API."""

import shutil
import struct
import tracemalloc
import zlib
from itertools import islice

import cv2
import huggingface_hub
import jax
import numpy as np
import pytest
from footage import assert_same, numbers, read_video, write_video
from PIL import Image
from support import random_faces, tiny_model

import twoaspect_jax
from twoaspect_jax import UserError
from twoaspect_jax.data.folder import open_split
from twoaspect_jax.data.images import read_image
from twoaspect_jax.inference import cropping, yunet
from twoaspect_jax.inference.rows import predict_rows
from twoaspect_jax.inference.video import read_frames
from twoaspect_jax.weights.saved import write_model_folder

SIDE = 192
BLANK = np.full((SIDE, SIDE, 3), 230, np.uint8)


@pytest.fixture(scope="module")
def model(model_folder, detector):
    return twoaspect_jax.load(model_folder, detector=detector)


@pytest.fixture(scope="module")
def people(real_faces):
    photos = (read_image(real_faces / f"photos/london_00{n}_neutral.jpg")[0] for n in (1, 2, 3, 4))
    return [cv2.resize(photo, (SIDE, SIDE), interpolation=cv2.INTER_AREA) for photo in photos]


@pytest.fixture(scope="module")
def footage(real_faces):
    return [pixels for _, pixels in islice(read_frames(real_faces / "videos/one_face.mp4"), 12)]


def test_an_aligned_folder_is_predicted_as_validation_is(data, aligned, predict, tmp_path):
    split = open_split(data, "validation")
    video = split[split.rows.videos == "validation-0"]
    (tmp_path / "crops").mkdir()
    for path, frame in zip(video.paths, video.rows.frames, strict=True):
        shutil.copy(path, tmp_path / "crops" / f"{frame}.jpg")  # unpadded: 10 comes after 9
    status, rows, _ = predict(tmp_path / "crops", "--aligned")
    frames, first = np.unique(video.rows.frames, return_index=True)
    assert status == 0 and [int(row["frame"]) for row in rows] == list(frames)
    wanted = predict_rows(aligned.predictor, video).outputs[first, 0]
    np.testing.assert_allclose([float(row["valence"]) for row in rows], wanted, atol=1e-5)
    assert ",".join(rows[0]) == (
        "source,frame,time,face,x,y,width,height,valence,arousal,expression,p_neutral,p_anger,"
        "p_disgust,p_fear,p_happiness,p_sadness,p_surprise,p_other,"
        "AU1,AU2,AU4,AU6,AU7,AU10,AU12,AU15,AU23,AU24,AU25,AU26,"
        "confidence,roll,right_eye_x,right_eye_y,left_eye_x,left_eye_y,nose_x,nose_y,"
        "right_mouth_x,right_mouth_y,left_mouth_x,left_mouth_y"
    )


@pytest.mark.parametrize("settings", [{}, {"smoothing": "bts", "time_aware": True}])
def test_file_arrays_and_stream_agree_at_any_batch_size(footage, detector, tmp_path, settings):
    write_model_folder(tiny_model(**settings), tmp_path / "model")
    model, other = (
        twoaspect_jax.load(tmp_path / "model", detector=detector, batch_size=n) for n in (0, 7)
    )
    video, stream = write_video(tmp_path / "video.mp4", footage), model.stream()
    assert_same(other.predict_frames(footage), model.predict(video))
    assert_same(map(stream.push, footage), model.predict(video, two_way=False))
    one_way, both = (numbers(model.predict(video, two_way=two_way)) for two_way in (False, True))
    assert np.allclose(one_way, both, atol=1e-5) == (not settings)


def test_rotation_tags_give_the_upright_result(model, footage, tmp_path):
    sideways = write_video(tmp_path / "phone.mp4", [np.rot90(f) for f in footage[:3]], rotation=-90)
    assert_same(model.predict(sideways), model.predict_frames(footage[:3]))

    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(footage[0])).save(tmp_path / "phone.jpg", exif=exif)
    stored = np.asarray(Image.open(tmp_path / "phone.jpg"))  # Pillow leaves it sideways
    assert_same(model.predict(tmp_path / "phone.jpg"), [model.predict_image(np.rot90(stored, -1))])


def test_each_frame_keeps_its_row_and_its_own_time(people, detector, predict, tmp_path):
    times, frames = [0, 0.03, 0.2, 0.21, 0.7], [people[0], BLANK, BLANK, people[0], BLANK]
    video, overlay = write_video(tmp_path / "v.mp4", frames, times), tmp_path / "overlay.mp4"
    status, rows, _ = predict(
        video, "--detector", detector, "--overlay", overlay, "--plot", tmp_path / "p.png"
    )
    assert status == 0 and [float(row["time"]) for row in rows] == pytest.approx(times)
    assert [(row["face"], bool(row["AU1"])) for row in rows] == [
        ("0", True),
        ("", False),
        ("", False),
        ("0", True),
        ("", False),
    ]
    drawn = read_video(overlay)[0]
    assert [picture.time for picture in drawn] == pytest.approx(times)
    assert drawn[0].pixels[:, :400].min() < 30 < drawn[1].pixels[:, :400].min()
    assert read_image(tmp_path / "p.png")[0].std() > 20


def test_people_keep_their_own_ids_and_a_newcomer_inherits_nothing(model, people):
    first, second, newcomer, _ = people
    scenes = [(BLANK, first)] * 2 + [(second, first)] * 2 + [(second, newcomer)] * 2
    frames = list(model.predict_frames([np.hstack(scene) for scene in scenes]))
    assert [[face.id for face in frame.faces] for frame in frames] == [
        [0],
        [0],
        [0, 1],
        [0, 1],
        [1, 2],
        [1, 2],
    ]
    alone = list(model.predict_frames(map(np.hstack, scenes), smoothing=False))
    assert frames[4].faces[1].aus == pytest.approx(alone[4].faces[1].aus, abs=1e-5)
    assert frames[3].faces[1].aus == pytest.approx(frames[2].faces[1].aus, abs=1e-5)  # it is still


def test_photos_are_not_smoothed_and_things_are_not_faces(model, real_faces):
    frames = list(model.predict(real_faces / "photos"))
    counts = {frame.source.rpartition("/")[2]: len(frame.faces) for frame in frames}
    assert counts["chelsea.png"] == counts["coffee.png"] == 0
    assert all(
        count == 1 for name, count in counts.items() if name.startswith(("london", "astronaut"))
    )
    assert_same(
        frames, [model.predict_image(read_image(real_faces / "photos" / n)[0]) for n in counts]
    )
    crops = model.crop_faces(read_image(real_faces / "photos/astronaut.png")[0])
    raw = model.predictor.outputs(model.predictor.logits(crops))
    np.testing.assert_allclose(numbers(frames[:1]), raw, atol=1e-5)


@pytest.mark.parametrize("scale", [0.5, 2, 4])
def test_alignment_takes_landmarks_to_the_template(scale):
    matrix = cv2.getRotationMatrix2D((0, 0), 20, scale) + np.array([[0, 0, 30], [0, 0, 200]])
    face = cv2.GaussianBlur(random_faces(1)[0], (0, 0), 4)
    scene = cv2.warpAffine(face, matrix, (800, 800), borderMode=cv2.BORDER_REPLICATE)
    landmarks = cropping.TEMPLATE.view(float).reshape(5, 2) @ matrix[:, :2].T + matrix[:, 2]
    centre, step = cropping.fit_template(landmarks @ [1, 1j])
    assert cropping.roll_of(step) == pytest.approx(20)
    crop = cropping.Pyramid(scene).cut(centre, step, 112)
    assert np.abs(crop - face.astype(int)).mean() < 1


def test_every_kind_of_image_reaches_the_model_as_rgb(aligned, tmp_path):
    rgb = random_faces(1)[0]
    grey, rgba = rgb[..., 0], np.dstack([rgb, np.full((112, 112), 255, np.uint8)])
    Image.fromarray(rgb).quantize().save(tmp_path / "palette.png")
    Image.fromarray(rgba).save(tmp_path / "rgba.png")
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "grey16.png")
    cv2.imwrite(str(tmp_path / "rgb16.png"), rgb[..., ::-1].astype(np.uint16) * 257)
    for file in tmp_path.iterdir():
        wanted = np.dstack([grey] * 3) if "grey" in file.name else rgb
        assert_same(aligned.predict(file), [aligned.predict_image(wanted)])
    for array, wanted in (
        (rgba, rgb),
        (rgb.astype(np.uint16) * 257, rgb),
        (grey, np.dstack([grey] * 3)),
    ):
        assert aligned.predict_image(array) == aligned.predict_image(wanted)
    assert aligned.predict_image(rgb) != aligned.predict_image(rgb[..., ::-1])
    with pytest.raises(UserError, match="uint8"):
        aligned.predict_image(rgb / 255)


@pytest.mark.slow
def test_memory_stays_flat_and_no_length_recompiles(aligned):
    def peak(count):
        face = random_faces(1)[0]
        tracemalloc.start()
        assert sum(1 for _ in aligned.predict_frames(face.copy() for _ in range(count))) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(5)
    with jax.no_tracing():
        assert peak(5001) < peak(500) + 1_000_000


def test_damaged_files_are_named_and_the_rest_is_kept(people, detector, predict, tmp_path):
    folder = tmp_path / "inputs"
    folder.mkdir()
    video = write_video(folder / "a_cut.mp4", [people[i % 4] for i in range(40)])
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    Image.fromarray(people[0]).save(folder / "z_good.jpg")
    (folder / "b_cut.jpg").write_bytes((folder / "z_good.jpg").read_bytes()[:1500])
    (folder / "c_text.mp4").write_text("not a video")
    (folder / "d_empty.png").touch()
    status, rows, errors = predict(folder, tmp_path / "absent.mp4", "--detector", detector)
    for cause in (
        "a_cut.mp4 is damaged",
        "b_cut.jpg is damaged",
        "c_text.mp4 is damaged",
        "d_empty.png is empty",
        "absent.mp4 does not exist",
    ):
        assert cause in errors
    assert (
        status == 1
        and len(rows) > 5
        and rows[-1]["source"].endswith("z_good.jpg")
        and rows[-1]["AU1"]
    )
    assert {row["source"].rpartition("/")[2] for row in rows} == {"a_cut.mp4", "z_good.jpg"}


def test_inputs_are_safe_and_names_stay_text(cli, model_folder, predict, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(random_faces(1)[0]).save("=1+1.png")
    original = (tmp_path / "=1+1.png").read_bytes()
    (tmp_path / "link.csv").symlink_to("=1+1.png")
    for outputs in (["--out", "link.csv"], ["--out", "o.csv", "--overlay", "=1+1.png"]):
        assert "would be overwritten" in cli("predict", model_folder, ".", "--aligned", *outputs)[2]
    _, (row,), _ = predict(
        model_folder, "=1+1.png", "--aligned", "--overlay", "seen.png"
    )  # two models
    assert row["source"] == "./=1+1.png" and (tmp_path / "=1+1.png").read_bytes() == original
    assert (tmp_path / "seen.png").exists()


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(aligned, tmp_path, side):
    Image.new("L", (1, 1)).save(file := tmp_path / "huge.png")
    data = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    file.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(UserError, match="limit of 150 megapixels"):
        list(aligned.predict(file))
    with pytest.raises(UserError, match="limit of 150 megapixels"):
        aligned.predict_image(np.broadcast_to(np.uint8(0), (side, side, 3)))


def test_the_downloaded_detector_is_checked_against_its_hash(detector, tmp_path, monkeypatch):
    copy = shutil.copyfile(detector, tmp_path / "yunet.onnx")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: copy)
    assert yunet.default_detector() == copy
    copy.write_bytes(b"something else")
    with pytest.raises(UserError, match="SHA-256"):
        yunet.default_detector()
    with pytest.raises(UserError, match="not a YuNet model"):
        yunet.YuNet(copy)
