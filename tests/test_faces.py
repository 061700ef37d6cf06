"""Faces are found, however small or turned, and people keep their ids."""

from itertools import permutations

import cv2
import numpy as np
import pytest

from twoaspect_jax.data.images import read_image
from twoaspect_jax.inference.detection import FaceFinder
from twoaspect_jax.inference.media import Clip, Picture
from twoaspect_jax.inference.sampling import sampled_pictures
from twoaspect_jax.inference.watching import FaceWatcher
from twoaspect_jax.inference.yunet import YuNet


@pytest.fixture(scope="module")
def watcher(detector):
    yunet = YuNet(detector)
    return lambda box_side=0: FaceWatcher(FaceFinder(yunet), box_side)


@pytest.fixture(scope="module")
def heads(real_faces):
    """Their faces are 70 px high."""
    photos = (read_image(real_faces / f"photos/london_00{n}_neutral.jpg")[0] for n in (1, 2, 3, 4))
    return [cv2.resize(p, (156, 156), interpolation=cv2.INTER_AREA)[:, 28:128] for p in photos]


def scene(size, *placed):
    pixels = np.full((size[1], size[0], 3), 225, np.uint8)
    for head, x, y in placed:
        pixels[y : y + head.shape[0], x : x + head.shape[1]] = head
    return pixels


def in_photo(watcher, pixels):
    return watcher.watch(Picture("", 0, None, pixels))


def ids_in(watcher, frames, fps=30):
    pictures = (Picture("", index, index / fps, pixels) for index, pixels in enumerate(frames))
    return [[seen.face for seen in watcher.watch(picture)[0]] for picture in pictures]


def test_yunet_finds_what_opencv_finds_with_it(detector, heads):
    pixels = scene((333, 170), (heads[0], 3, 5), (heads[1], 201, 11))
    peer = cv2.FaceDetectorYN.create(str(detector), "", (333, 170), 0.3)
    wanted = peer.detect(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1]
    wanted[:, :2] += wanted[:, 2:4] / 2
    found = [[*points.view(float), score] for score, points in YuNet(detector)(pixels)]
    assert len(found) == 2
    np.testing.assert_allclose(found, wanted, atol=1e-3)


@pytest.mark.parametrize(("size", "height"), [((1920, 1080), 40), ((3840, 2160), 70)])
def test_small_faces_are_found_beside_a_large_one(watcher, heads, size, height):
    scale = {"dsize": None, "fx": height / 70, "fy": height / 70, "interpolation": cv2.INTER_AREA}
    small = [(cv2.resize(head, **scale), 201 * n + 37, 149 * n + 3) for n, head in enumerate(heads)]
    large = cv2.resize(heads[0], None, fx=6, fy=6), 1200, 50
    sightings, _ = in_photo(watcher(), scene(size, *small, large))
    heights = [seen.place.box[3] for seen in sightings]
    assert heights == pytest.approx([height] * 4 + [420], rel=0.2)


def test_a_small_newcomer_is_found_within_half_a_second_and_then_in_every_frame(watcher, heads):
    small = cv2.resize(heads[1], None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
    frames = [scene((1280, 720), *[(small, 600 + 2 * n, 300)][: n > 2]) for n in range(20)]
    assert ids_in(watcher(), frames)[15:] == [[0]] * 5


@pytest.mark.parametrize("dimming", [1, 5])
def test_someone_who_appears_at_once_is_found_at_once(watcher, heads, dimming):
    placed = (heads[0], 40, 100), (heads[1], 400, 150)
    frames = [scene((640, 360), *placed[: 1 + (n > 1)]) // dimming for n in range(4)]
    assert ids_in(watcher(), frames) == [[0], [0], [0, 1], [0, 1]]


def test_someone_who_fades_in_is_found_within_five_frames(watcher, heads):
    empty, full = scene((640, 360)), scene((640, 360), (heads[1], 400, 150))
    frames = [cv2.addWeighted(full, n / 30, empty, 1 - n / 30, 0) for n in range(30)]
    first = next(n for n, pixels in enumerate(frames) if in_photo(watcher(), pixels)[0])
    assert ids_in(watcher(), frames)[first + 4] == [0]


def test_a_followed_face_spares_most_scans(detector, heads):
    yunet, widths = YuNet(detector), []
    find = FaceFinder(lambda pixels: widths.append(pixels.shape[1]) or yunet(pixels))
    frames = [scene((640, 360), (heads[0], 40 + 3 * n, 100)) for n in range(30)]
    assert ids_in(FaceWatcher(find), frames) == [[0]] * 30
    assert 6 <= widths.count(320) < 10 and widths.count(640) == 2


@pytest.mark.parametrize("degrees", [25, 60, 90, 180, -90, -130])
def test_a_turned_face_gives_an_upright_crop(watcher, real_faces, degrees):
    photo = read_image(real_faces / "photos/london_002_smiling.jpg")[0]
    matrix = cv2.getRotationMatrix2D((337, 337), degrees, 0.6)
    turned = cv2.warpAffine(photo, matrix, (675, 675), borderMode=cv2.BORDER_REPLICATE)
    for box_side in (0, 64):
        (((upright,), (wanted,)), ((seen,), (found,))) = (
            in_photo(watcher(box_side), pixels) for pixels in (photo, turned)
        )
        assert np.corrcoef(found.ravel(), wanted.ravel())[0, 1] > 0.8
    assert abs((seen.place.roll - upright.place.roll - degrees + 180) % 360 - 180) < 6
    landmarks = np.array(upright.place.landmarks) @ matrix[:, :2].T + matrix[:, 2]
    np.testing.assert_allclose(seen.place.landmarks, landmarks, atol=12)


@pytest.mark.parametrize(("name", "roll"), [("turned_60.jpg", 60), ("turned_180.jpg", 180)])
def test_roll_counts_anticlockwise(watcher, real_faces, name, roll):
    (seen,), _ = in_photo(watcher(), read_image(real_faces / "awkward" / name)[0])
    assert seen.place.roll % 360 == pytest.approx(roll + 5, abs=5)  # she tilts her head herself


@pytest.mark.parametrize(
    ("name", "first", "last", "people"),
    [("crossing", [0, 1], [1, 0], 2), ("returning", [0, 1], [0, 1], 2), ("dark_cuts", [0], [3], 4)],
)
def test_people_keep_their_ids(watcher, real_faces, name, first, last, people):
    watch, clip = watcher().watch, Clip.of(real_faces / "awkward" / f"{name}.mp4")
    frames = [watch(picture)[0] for picture in clip.pictures([])]
    ids = [[seen.face for seen in frame] for frame in frames]
    assert (ids[0], ids[-1], len({id for frame in ids for id in frame})) == (first, last, people)
    starts = [seen.face for frame in frames for seen in frame if seen.gap is None]
    assert starts == [*range(people), *[1] * (name == "returning")]  # after 4 s, smoothing anew


@pytest.mark.slow
def test_every_pair_crosses(watcher, heads):
    for behind, in_front in permutations(heads, 2):
        places = range(0, 301, 12)
        frames = [scene((400, 156), (behind, x, 0), (in_front, 300 - x, 0)) for x in places]
        ids = ids_in(watcher(), frames)
        assert ids[-1] == [1, 0] and max(map(max, filter(None, ids))) == 1


def london_ids(watcher, folders, footage):
    """[folders, 2]: each is on screen for two frames, and then comes a cut."""
    frames = []
    for folder in folders:
        for file in sorted(folder.iterdir())[4:6]:
            pixels = scene((160, 160), (read_image(file)[0], 24, 24))
            grey = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
            frames.append({"dark": pixels // 5, "grey": grey, "slow": pixels}[footage])
    return np.reshape(ids_in(watcher, frames, 1 if footage == "slow" else 30), (len(folders), 2))


@pytest.mark.slow
@pytest.mark.parametrize("footage", ["dark", "grey", "slow"])
def test_someone_who_comes_back_smiling_mostly_keeps_their_id(watcher, real_faces, footage):
    folders = sorted((real_faces / "london/cropped_aligned").iterdir())
    folders = folders[2::4] + folders[3::4]  # every second person; the limits come from the others
    neutral, smiling = np.split(london_ids(watcher(), folders, footage), 2)
    kept = (neutral[:, 1] == smiling[:, 1]).mean()
    print(f"{footage}: {kept:.0%} of {len(neutral)} keep their id")
    assert kept > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("footage", ["dark", "grey", "slow"])
def test_a_cut_to_someone_else_gets_a_new_id(watcher, real_faces, footage):
    folders = sorted((real_faces / "london/cropped_aligned").iterdir())[::2]
    ids = london_ids(watcher(), folders, footage)
    wrong = sum(ids[person, 0] in ids[:person] for person in range(82))
    split = (ids[:, 0] != ids[:, 1]).sum()
    print(f"{footage}: {wrong} wrong of 81 cuts; {split} people split")
    assert wrong <= 3 and split <= 3


@pytest.mark.slow
@pytest.mark.parametrize("fps", [None, 1])
def test_one_person_keeps_one_id_behind_her_hand(watcher, real_faces, fps):
    watcher, ids = watcher(), []
    for picture, due in sampled_pictures(
        Clip.of(real_faces / "videos/one_face.mp4"), [], fps, True
    ):
        if due:
            ids += [seen.face for seen in watcher.watch(picture)[0]]
        else:
            watcher.glance(picture)
    assert ids == [0] * (20 if fps else 472)
