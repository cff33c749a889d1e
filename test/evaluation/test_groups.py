"""Which recordings, stills and rows count as one independent unit."""

from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from support import bags
from support.drives import IMAGE_SIZE, render_fixed_camera, render_pan, render_texture, simulate_drive, write_stills
from support.manual import REPOSITORY_ROOT

from sysuq_ros.analysis.failure_probability import Observations
from sysuq_ros.datasets.dataset import Dataset
from sysuq_ros.datasets.grouping.content import DatasetContent
from sysuq_ros.datasets.grouping.groups import find_groups
from sysuq_ros.datasets.grouping.links import iter_clock_links, label_components
from sysuq_ros.datasets.grouping.rows import remove_copied_rows
from sysuq_ros.datasets.settings import DatasetSettings
from sysuq_ros.simulation.landings import LANDINGS
from sysuq_ros.simulation.recording import write_landing

REAL_START_S = 1_700_000_000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def load_groups(recordings, require_images=False, **settings):
    dataset = Dataset.open(DatasetSettings(recordings=recordings, **settings), require_images=require_images)
    return find_groups(DatasetContent(dataset)).groups


def write_drives(directory, drives, **options):
    return [drive.write(directory / name, **options) for name, drive in drives.items()]


def get_reasons(groups):
    return {" ".join(group.recordings): group.reason for group in groups if len(group.recordings) > 1}


def write_stamped_bag(path, start_s, x):
    stamps_ns = bags.make_stamps_ns(20, start_s * bags.SECOND_NS)
    topic = bags.make_static_object_topic(stamps_ns, track_id="1", x=x)
    return bags.write_bag(path, {"/detections": topic, "/ground_truth": topic})


def test_groups_join_cut_labels_in_any_order(tmp_path, rng):
    drives = [simulate_drive(rng) for _ in range(3)]
    clips = {
        f"{'xyz'[index]}{'cab'[part]}": drive.cut(start, end)
        for index, drive in enumerate(drives)
        for part, (start, end) in enumerate(pairwise((0, 17, 41, 60)))
    }
    groups = load_groups(sorted(write_drives(tmp_path, clips)))
    assert get_reasons(groups) == dict.fromkeys(["xa xb xc", "ya yb yc", "za zb zc"], "the labels continue")


@pytest.mark.parametrize(
    "create_copy",
    [
        pytest.param(lambda drive: drive.cut(20, 35), id="excerpt"),
        pytest.param(lambda drive: drive.resize(0.75), id="resized"),
        pytest.param(
            lambda drive: replace(drive, truth=drive.truth.round(), detections=drive.detections[:9]), id="rounded"
        ),
        pytest.param(lambda drive: replace(drive, truth=drive.truth[drive.truth[:, 1] < 3]), id="fewer_labels"),
    ],
)
def test_groups_join_copy_without_images(tmp_path, rng, create_copy):
    original, other = simulate_drive(rng), simulate_drive(rng)
    groups = load_groups(write_drives(tmp_path, {"a": original, "b": other, "c": create_copy(original)}))
    assert get_reasons(groups) == {"a c": "shared labels or detections"}


def test_groups_join_re_encoded_and_cut_video_with_other_labels(tmp_path, rng):
    first, second, third = (replace(simulate_drive(rng, 120), images=render_pan(rng, 120)) for _ in range(3))
    originals = {"a": first, "b": second.cut(0, 50), "c": third}
    derived = {"d": first.cut(43, 74).relabel(rng).resize(0.5), "e": second.cut(50, 120).relabel(rng)}
    groups = load_groups([*write_drives(tmp_path, originals), *write_drives(tmp_path, derived, crf=30)])
    assert get_reasons(groups) == {"a d": "shared frames", "b e": "the video continues"}


@pytest.mark.parametrize("object_count", [0, 2], ids=["empty_sky", "fixed_camera"])
def test_groups_separate_days_with_one_background(tmp_path, rng, object_count):
    sky = np.broadcast_to(np.linspace(120, 200, IMAGE_SIZE[1], dtype=np.uint8)[:, None, None], (*IMAGE_SIZE[::-1], 3))
    background = render_texture(rng, *IMAGE_SIZE) if object_count else sky
    parked_car = [[frame, 99, 10, 10, 30, 30, 1, 1, 1] for frame in range(1, 41)]
    days = {}
    for index in range(6):
        day = simulate_drive(rng, 40, object_count=1)
        images = render_fixed_camera(rng, background, 40, object_count)
        days[f"day{index}"] = replace(day, truth=np.vstack((day.truth, parked_car)), images=images)
    assert len(load_groups(write_drives(tmp_path, days))) == 6


def test_groups_separate_days_that_differ_only_in_flicker(tmp_path, rng):
    background = render_texture(rng, *IMAGE_SIZE)
    days = {
        f"day{index}": replace(
            simulate_drive(rng, 30), images=[(background * gain).astype(np.uint8) for gain in rng.uniform(0.8, 1, 30)]
        )
        for index in range(6)
    }
    assert len(load_groups(write_drives(tmp_path, days))) == 6


def test_groups_join_copy_of_fixed_camera_among_other_days(tmp_path, rng):
    background = render_texture(rng, *IMAGE_SIZE)
    days = {
        f"day{index}": replace(simulate_drive(rng, 40), images=render_fixed_camera(rng, background, 40))
        for index in range(4)
    }
    copy = days["day2"].cut(5, 37).relabel(rng).write(tmp_path / "copy", crf=26)
    assert get_reasons(load_groups([*write_drives(tmp_path, days), copy])) == {"day2 copy": "shared frames"}


def test_groups_separate_sample_bags():
    assert len(load_groups([path.parent for path in REPOSITORY_ROOT.glob("bags/*/metadata.yaml")])) == 3


def test_groups_separate_simulated_landings(tmp_path):
    """These three approach the runway in nearly the same light."""
    names = ("noon_clear", "noon_truck_crossing", "gusts_clear")
    paths = [write_landing(LANDINGS[name], tmp_path, frame_stride=16) for name in names]
    assert len(load_groups(paths, require_images=True)) == 3


def test_groups_separate_real_clips_of_sky(data_directory):
    clips = sorted((data_directory / "airborne").glob("bird_00*"))
    assert len(load_groups(clips, require_images=True, streams={"end": 1.5})) == len(clips) == 7


@pytest.mark.parametrize(
    ("starts_s", "stated_groups", "expected_count"),
    [
        ((REAL_START_S, REAL_START_S + 1), (None, None), 1),
        ((REAL_START_S, REAL_START_S + 2), (None, None), 1),
        ((REAL_START_S, REAL_START_S + 60), (None, None), 2),
        ((1, 1), (None, None), 2),
        ((REAL_START_S, REAL_START_S + 1), ("left", "right"), 2),
        ((1, REAL_START_S), (7, 7), 1),
    ],
    ids=["overlap", "adjoin", "apart", "simulated_time", "stated_apart", "stated_together"],
)
def test_groups_follow_stamps_unless_stated(tmp_path, starts_s, stated_groups, expected_count):
    entries = [
        {"path": write_stamped_bag(tmp_path / f"bag{index}", start_s, x=50 + 100 * index), "group": group}
        for index, (start_s, group) in enumerate(zip(starts_s, stated_groups, strict=True))
    ]
    assert len(load_groups(entries)) == expected_count


@pytest.mark.parametrize("seed", range(20))
def test_clock_links_equal_pairwise_comparison(seed):
    rng = np.random.default_rng(seed)
    starts_s, is_stated = rng.uniform(0, 200, 25), rng.random(25) < 0.5
    ends_s = starts_s + rng.exponential(8, 25)
    is_near = (starts_s[:, None] <= ends_s + 2) & (starts_s <= ends_s[:, None] + 2)
    _, expected = connected_components(is_near & ~np.outer(is_stated, is_stated))
    links = iter_clock_links(list(zip(starts_s, ends_s, strict=True)), is_stated)
    assert label_components(25, links).tolist() == expected.tolist()


def test_group_by_joins_matches_and_never_splits_copies(tmp_path, rng):
    drives = {name: simulate_drive(rng, 20) for name in ("mon_1", "mon_2", "tue_1", "wed_1")}
    paths = write_drives(tmp_path, drives | {"thu_1": drives["wed_1"].cut(0, 19)})
    assert get_reasons(load_groups(paths, group_by=r"^(\w+)_\d$")) == {
        "mon_1 mon_2": "stated as one group",
        "wed_1 thu_1": "shared labels or detections",
    }


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular expression"), ("^friday", "matches no name")])
def test_group_by_rejects_unusable_pattern(tmp_path, rng, pattern, message):
    with pytest.raises(ValueError, match=message):
        load_groups([simulate_drive(rng, 20).write(tmp_path / "monday")], group_by=pattern)


def test_groups_keep_still_with_its_resized_copy(tmp_path, rng):
    stills = {f"a{index:02d}": render_texture(rng, *IMAGE_SIZE) for index in range(40)}
    copies = {f"b{name}": cv2.resize(image, (96, 72), interpolation=cv2.INTER_AREA) for name, image in stills.items()}
    paths = [write_stills(tmp_path / "first", stills), write_stills(tmp_path / "second", copies, ".jpg")]
    groups = load_groups(paths, require_images=True)
    assert len(groups) == 30
    for group in groups:
        names = [name for name in group.images if name.startswith("a")]
        assert group.images == [*names, *(f"b{name[:-4]}.jpg" for name in names)]


def test_groups_join_stills_of_one_video_but_not_of_one_background(tmp_path, rng):
    background = render_texture(rng, *IMAGE_SIZE)
    stills = {f"video{video}_{index}": image for video in range(2) for index, image in enumerate(render_pan(rng, 8))}
    stills |= {f"fixed{index:02d}": render_fixed_camera(rng, background, 2)[1] for index in range(12)}
    groups = load_groups([write_stills(tmp_path, stills)], require_images=True)
    assert [len(group.images) for group in groups] == [1] * 12 + [8, 8]


def test_group_by_matches_file_names_of_stills(tmp_path, rng):
    stills = {f"{index}_site{index % 3}": render_texture(rng, *IMAGE_SIZE) for index in range(9)}
    groups = load_groups([write_stills(tmp_path, stills)], require_images=True, group_by=r"site\d")
    assert [group.images for group in groups] == [
        [f"{index}_site{site}.png" for index in range(site, 9, 3)] for site in range(3)
    ]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_rows_drop_copies_and_join_their_groups(rng, is_shuffled):
    costs = rng.random(60) if is_shuffled else rng.random(60) < 0.1
    rows = np.append(np.arange(60), rng.permutation(30) if is_shuffled else np.arange(30))
    table = Observations.from_columns(costs[rows], rng.random(60).round(2)[rows], None, np.arange(90) // 30)
    distinct = remove_copied_rows(table)
    assert (distinct.cost.tolist(), len(np.unique(distinct.group))) == (costs.tolist(), 2)


@pytest.mark.parametrize("levels", ["constant", "grid", "binned", "sorted"])
def test_rows_keep_equal_rows_that_chance_explains(rng, levels):
    binned = rng.integers(10, size=3000) / 10
    level = {"constant": np.zeros(3000), "grid": np.arange(3000) % 50 / 49, "binned": binned, "sorted": np.sort(binned)}
    costs = (rng.random(3000) < 0.02) / 3
    assert len(remove_copied_rows(Observations.from_columns(costs, level[levels], None, None))) == 3000
