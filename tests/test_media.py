"""Ordinary files and folders, read as a player or a file manager shows them."""

import os
import subprocess
import sys

import av
import numpy as np
import pytest
from footage import assert_same, read_video, write_video
from PIL import Image, ImageOps
from support import random_faces

from twoaspect_jax.data.images import read_image
from twoaspect_jax.inference import hdr
from twoaspect_jax.inference.media import find_clips


@pytest.fixture
def awkward(real_faces):
    return real_faces / "awkward"


def times(pictures):
    return [picture.time for picture in pictures]


def encode(path, frames, codec="libx264", options=None, first=0, **tags):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options or {})
        shape = {"width": frames[0].width, "height": frames[0].height}
        for name, value in (shape | {"pix_fmt": frames[0].format.name} | tags).items():
            setattr(stream.codec_context, name, value)
        for index, frame in enumerate(frames, first):
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def yuv(pictures, **conversion):
    frames = (av.VideoFrame.from_ndarray(picture, "rgb24") for picture in pictures)
    return [frame.reformat(format="yuv420p", **conversion) for frame in frames]


@pytest.mark.parametrize(
    ("name", "count", "period"),
    [("b_frames.avi", 50, 0.04), ("joined.ts", 100, 0.04), ("animated.webp", 10, 0.1)],
)
def test_times_rise_evenly(awkward, name, count, period):
    pictures, problems = read_video(awkward / name)
    assert not problems and times(pictures) == pytest.approx(period * np.arange(count))


def test_a_copy_of_an_avi_and_a_joint_that_leaps_ahead(awkward, tmp_path):
    with av.open(awkward / "b_frames.avi") as avi, av.open(tmp_path / "copy.mkv", "w") as copy:
        stream = copy.add_stream_from_template(avi.streams.video[0])
        for packet in filter(lambda packet: packet.size, avi.demux()):
            packet.stream = stream
            copy.mux(packet)
    steps = np.diff(times(read_video(tmp_path / "copy.mkv")[0]))
    assert len(steps) == 49 and steps.min() > 0.039 and np.median(steps) == pytest.approx(0.04)

    parts = [encode(tmp_path / f"{n}.ts", yuv(random_faces(9)), first=n) for n in (0, 9000)]
    (tmp_path / "both.m2ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    pictures, problems = read_video(tmp_path / "both.m2ts")
    assert not problems and times(pictures) == pytest.approx(0.04 * np.arange(18))


def test_a_bad_packet_costs_one_frame_and_is_named(awkward, predict):
    status, rows, errors = predict(awkward / "bad_packet.mp4", "--aligned")
    assert (status, len(rows)) == (1, 49) and "near 0.2 s cannot be decoded" in errors
    assert float(rows[-1]["time"]) == pytest.approx(49 * 0.04)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flipped", [False, True])
def test_every_turn_and_flip_is_applied(tmp_path, degrees, flipped):
    stored = np.hstack(random_faces(2))
    (picture,), _ = read_video(write_video(tmp_path / "v.mp4", [stored], None, degrees, flipped))
    turned = np.rot90(stored, degrees // 90)
    np.testing.assert_array_equal(picture.pixels, turned[:, ::-1] if flipped else turned)


def test_a_mirrored_face_is_upright_on_the_left(awkward, detector, predict):
    _, rows, _ = predict(awkward / "mirrored.mp4", "--detector", detector)
    pixels = read_video(awkward / "mirrored.mp4")[0][0].pixels
    with av.open(awkward / "mirrored.mp4") as container:
        stored = next(container.decode()).to_ndarray(format="rgb24")
    np.testing.assert_array_equal(pixels, stored[:, ::-1])
    assert float(rows[0]["x"]) + float(rows[0]["width"]) < pixels.shape[1] / 2


def test_hlg_has_the_colours_that_are_shown(awkward):
    (picture,), _ = read_video(awkward / "hlg.mp4")
    errors = np.abs(picture.pixels - read_image(awkward / "hlg_as_shown.png")[0].astype(int))
    assert errors.mean() < 3 and np.percentile(errors, 99) <= 10


@pytest.mark.parametrize(
    ("transfer", "grey", "white"), [(hdr.HLG, 0.38, 0.75), (hdr.PQ, 0.38, 0.58)]
)
def test_hdr_follows_the_reference_levels_of_bt_2408(transfer, grey, white):
    signal = np.array([0, grey, white, 0.9, 1])[None, :, None].repeat(3, axis=2)
    shown = hdr.to_srgb((65535 * signal).astype(np.uint16), transfer, hdr.BT2020)[0, :, 1].tolist()
    assert shown[:3] == pytest.approx([0, 100, 246], abs=2)  # the grey card is 26 nits of 203
    assert shown[2] < shown[3] <= shown[4]


@pytest.mark.parametrize("color_range", [1, 2])
def test_a_videos_matrix_and_range_are_honoured(tmp_path, color_range):
    colour = np.full((16, 16, 3), (40, 200, 90), np.uint8)  # the wrong matrix is 15 levels out
    frames = yuv([colour], dst_colorspace="ITU709", dst_color_range=color_range)
    path = encode(tmp_path / "v.mkv", frames, "ffv1", colorspace=1, color_range=color_range)
    assert np.abs(read_video(path)[0][0].pixels - colour.astype(int)).max() <= 3


def test_an_overlay_is_tagged_with_the_colours_that_it_has(predict, tmp_path):
    colour = np.full((480, 480, 3), (40, 200, 90), np.uint8)
    video, overlay = write_video(tmp_path / "v.mp4", [colour] * 2), tmp_path / "overlay.mp4"
    predict(video, "--aligned", "--overlay", overlay)
    with av.open(overlay) as container:
        frame = next(container.decode())
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1,) * 4
    assert frame.to_ndarray(format="rgb24")[400, 200].tolist() == pytest.approx(
        [40, 200, 90], abs=3
    )


@pytest.mark.parametrize("suffix", [".webp", ".png", ".avif", ".gif", ".tif"])
def test_every_frame_of_an_animation_is_read(tmp_path, suffix):
    first, *others = map(Image.fromarray, faces := random_faces(3))
    first.save(
        tmp_path / f"a{suffix}", save_all=True, append_images=others, duration=[100, 300, 50]
    )
    pictures, problems = read_video(tmp_path / f"a{suffix}")
    assert not problems
    assert times(pictures) == ([None] * 3 if suffix == ".tif" else pytest.approx([0, 0.1, 0.4]))
    assert np.abs([picture.pixels for picture in pictures] - faces.astype(int)).mean() < 8


@pytest.mark.parametrize("suffix", [".avif", ".heic", ".jfif", ".jp2", ".ppm", ".tga"])
def test_more_kinds_of_photo_are_read_upright(tmp_path, suffix):
    image, exif = Image.fromarray(np.hstack(random_faces(2))), Image.Exif()
    exif[0x0112] = 6 if suffix in (".avif", ".heic", ".jfif") else 1
    image.info["exif"] = exif.tobytes()
    image.save(tmp_path / f"photo{suffix}", exif=exif.tobytes(), quality=95)
    (clip,) = find_clips(tmp_path, aligned=False)
    (picture,) = clip.pictures([])
    assert np.abs(picture.pixels - np.asarray(ImageOps.exif_transpose(image), int)).mean() < 5

    file = clip.files[0]
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    pictures, (problem,) = read_video(file)
    assert not pictures and "damaged" in problem


def test_links_are_followed_and_whatever_is_left_out_is_named(predict, tmp_path):
    folder, face = tmp_path / "study", Image.fromarray(random_faces(1)[0])
    for name in ("study/own/a.png", "study/.thumbs/a.png", "study/._a.png", "elsewhere/b.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        face.save(tmp_path / name)
    links = {"linked": "../elsewhere", "loop": ".", "again": "own", "gone.jpg": "nowhere"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    for number in range(7):
        (folder / f"{number}.cr2").touch()
    status, rows, errors = predict(folder, "--aligned")
    assert [os.path.relpath(row["source"], folder) for row in rows] == ["linked/b.png", "own/a.png"]
    for name in (".thumbs", "._a.png", "loop", "again", "gone.jpg", "4.cr2 and 2 more"):
        assert f"{folder}/{name}" in errors
    assert status == 0


def test_a_video_without_a_decoder_is_named_and_the_rest_goes_on(predict, tmp_path):
    good = write_video(tmp_path / "good.mp4", random_faces(2))
    odd = encode(tmp_path / "odd.avi", yuv(random_faces(2)), "mpeg4")
    odd.write_bytes(odd.read_bytes().replace(b"FMP4", b"ZZZZ"))
    status, rows, errors = predict(odd, good, "--aligned")
    assert (status, len(rows)) == (
        1,
        2,
    ) and "odd.avi is in a format that FFmpeg has no decoder" in errors


def test_files_too_large_for_the_memory_are_named(tmp_path):
    Image.new("L", (12000, 12000)).save(tmp_path / "a.png", compress_level=1)
    encode(
        tmp_path / "b.avi",
        [av.VideoFrame.from_ndarray(np.zeros((12000, 12000), np.uint8), "gray")],
        "png",
    )
    Image.new("L", (9, 9)).save(tmp_path / "c.png")
    program = """
import pathlib, resource
from twoaspect_jax.inference.media import find_clips
clips, problems = find_clips(pathlib.Path(), False), []
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 400_000_000,) * 2)
print([picture.source for clip in clips for picture in clip.pictures(problems)], *problems)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.startswith("['c.png']") and printed.count("too large for this machine's") == 2


def test_a_forgotten_model_is_said_to_be_missing(cli, tmp_path):
    videos = [write_video(tmp_path / name, random_faces(2)) for name in ("a.mp4", "b.mp4")]
    assert "MODEL is missing" in cli("predict", *videos, "--out", tmp_path / "out.csv")[2]


def test_frames_from_a_reused_buffer_stay_apart(aligned):
    faces, buffer = random_faces(6), np.empty((112, 112, 3), np.uint8)

    def camera():
        for buffer[...] in faces:
            yield buffer

    assert_same(aligned.predict_frames(camera()), aligned.predict_frames(faces))
