import numpy as np
import pytest
from support.runway import PARKED, SQUARE, TRUCK, make_boxes

from sysuq_ros import Tracker
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.tracking.advisory import (
    CLEAR_CODE,
    Advisory,
    AdvisorySettings,
    AdvisoryState,
    AdvisoryStateMachine,
    MemberMasks,
    combine_advisories,
    compute_advisory_codes,
    decode_advisory,
    find_degraded_cells,
)
from sysuq_ros.tracking.box_margins import BoxMargins
from sysuq_ros.tracking.outlines import FrameOutlines

OCCLUDED_CAUSE = "a nearer object hides the runway"
FAR_END = (110, 100, 120, 110)  # on the runway, far from TRUCK
OCCLUDER = (170, 0, 230, 360)  # nearer than SQUARE, and truncated by the lower edge of the image
CONFIRMED_TRUCK_FRAMES = [[]] * 4 + [[(TRUCK, 0.999)]] * 3


def is_zone_obstructed(outline, corners):
    return AdvisoryStateMachine(AdvisorySettings()).is_obstructed(outline, corners)


def compute_advisories(frames, times_s=None, unreliable_frames=(), timeout_s=1, outline=SQUARE):
    """Track `frames`, which are lists of (corners, score) and by default at 4 Hz, and return their advisories."""
    tracker, state_machine = Tracker(), AdvisoryStateMachine(AdvisorySettings(), timeout_s)
    advisories = []
    for frame, (detections, time_s) in enumerate(zip(frames, times_s or np.arange(len(frames)) / 4, strict=True)):
        boxes = make_boxes(detections)
        tracks = tracker.update(boxes.corners, boxes.score, time_s)
        cause = "unreliable" if frame in unreliable_frames else None
        advisories.append(
            state_machine.update(int(time_s * 1e9), outline, tracks.boxes[tracks.confirmed], boxes, cause)
        )
    return advisories


def compute_states(*arguments, **options):
    """Return the first letter of each frame's state: clear, occupied or unknown."""
    return "".join(advisory.state.value[0] for advisory in compute_advisories(*arguments, **options))


@pytest.mark.parametrize("detections", [[], [(PARKED, 0.9)]])
def test_warm_up_follows_each_time_discontinuity(detections):
    times_s = [0, 0.25, 0.5, 0.75, 2, 2.25, 2.5, 2.75, 1, 1.25, 1.5, 1.75]
    assert compute_states([detections] * 12, times_s) == "uucc" * 3


@pytest.mark.parametrize("detections", [[], [(PARKED, 0.9)]])
def test_warm_up_follows_unreliable_frame(detections):
    assert compute_states([detections] * 8, unreliable_frames=[4]) == "uuccuucc"


def test_warm_up_continues_while_unconfirmed_object_is_on_runway():
    assert compute_states([[(TRUCK, 0.6)]] * 14) == "u" * 11 + "ooo"
    assert compute_states([[(TRUCK, 0.4)]] * 20 + [[]] * 3) == "u" * 21 + "cc"


def test_alert_is_held_by_low_confidence_detections_of_intruder():
    assert compute_states(CONFIRMED_TRUCK_FRAMES + [[(TRUCK, 0.25)], [], [], []] * 20) == "uucc" + "o" * 83


def test_alert_is_not_held_by_distant_clutter():
    expected = compute_states(CONFIRMED_TRUCK_FRAMES + [[]] * 20)
    assert expected.endswith("c" * 10)
    assert compute_states(CONFIRMED_TRUCK_FRAMES + [[(FAR_END, 0.4)]] * 20) == expected


def test_advisory_is_unchanged_at_low_frame_rate():
    frames = [[(TRUCK, 0.6)]] * 14 + [[(TRUCK, 0.25)]] * 20
    assert compute_states(frames, list(range(0, 68, 2)), timeout_s=3) == "u" * 11 + "o" * 23


def test_alert_overrides_unreliable_frames():
    assert compute_states([[(TRUCK, 0.999)]] * 3, unreliable_frames=range(3)) == "ooo"


@pytest.mark.parametrize(
    "outline",
    [
        SQUARE,
        SQUARE[::-1],
        [[160, 240], [240, 240], [360, 330], [40, 330]],
        [[200, 200], [300, 270], [200, 340], [100, 270]],
        [[50, 200], [350, 200], [350, 360], [280, 360], [280, 260], [120, 260], [120, 360], [50, 360]],
        [[100, 100], [300, 100], [100, 250], [300, 250]],
        [[190, 150], [200, 150], [195, 155]],
    ],
    ids=["square", "reversed", "trapezoid", "diamond", "concave", "self_intersecting", "inside_box"],
)
def test_nearer_object_makes_zone_unknown(outline):
    outline = np.array(outline, float)
    advisories = compute_advisories([[]] * 4 + [[(OCCLUDER, 0.999)]] * 20, outline=outline)
    assert advisories[3].state.value == "clear"
    assert {(state.value, cause) for state, cause in advisories[4:]} == {("unknown", OCCLUDED_CAUSE)}
    assert is_zone_obstructed(outline, np.array([OCCLUDER]))


@pytest.mark.parametrize(
    "corners",
    [(100, 0, 300, 95), (310, 0, 400, 360), (150, 255, 250, 360), (285, 235, 400, 360), (0, 0, 101, 360)],
    ids=["beyond", "lateral", "below", "corner", "jitter"],
)
def test_object_that_hides_negligible_area_leaves_zone_clear(corners):
    assert compute_states([[(corners, 0.999)]] * 8) == "uu" + "c" * 6
    assert not is_zone_obstructed(SQUARE, np.array([corners]))


def test_object_that_walks_through_zone_to_camera_is_never_clear():
    bottoms = [*range(150, 400, 5), *[400] * 40]
    frames = [[((170, max(bottom - 250, 0), 230, min(bottom, 360)), 0.9)] for bottom in bottoms]
    states = compute_states(frames)
    assert "c" not in states
    assert states.endswith("u" * 40)


def test_occlusion_is_held_by_low_confidence_detections():
    frames = [[(OCCLUDER, 0.999)]] * 3 + [[(OCCLUDER, 0.25)], [], [], []] * 20
    assert compute_states(frames) == "u" * 83


def test_occlusion_ends_after_object_leaves():
    assert compute_states([[(OCCLUDER, 0.999)]] * 3 + [[]] * 20).endswith("c" * 10)


def test_warm_up_continues_while_unconfirmed_object_hides_zone():
    assert compute_states([[(OCCLUDER, 0.4)]] * 20) == "u" * 20


def test_single_false_positive_does_not_start_occlusion():
    assert compute_states([[]] * 4 + [[(OCCLUDER, 0.7)]] + [[]] * 3) == "uu" + "c" * 6


def test_alert_overrides_occlusion():
    assert compute_states([[(OCCLUDER, 0.999), (FAR_END, 0.999)]] * 3) == "ooo"


def generate_recording(seed, frame_count=600):
    """Return the arguments of `compute_advisory_codes` from `stamps_ns` on, with random gaps, faults and boxes."""
    rng = np.random.default_rng(seed)
    stamps_ns = rng.choice([-1, 0, 1, 8], frame_count, p=[0.01, 0.01, 0.96, 0.02]).cumsum() * 250_000_000
    polygons = [SQUARE, SQUARE[:3] + 30, SQUARE[:2]]
    outlines = FrameOutlines(polygons, rng.choice([-1, 0, 1, 2], frame_count, p=[0.02, 0.7, 0.26, 0.02]))
    is_unreliable = rng.random(frame_count) < 0.03

    def generate_boxes(count):
        top_left = rng.uniform(50, 280, (count, 2))
        corners = np.hstack((top_left, top_left + 50))
        return Boxes.from_columns(rng.integers(frame_count, size=count), corners, rng.random(count))

    return stamps_ns, outlines, generate_boxes(40), generate_boxes(300), is_unreliable


@pytest.mark.parametrize("seed", range(5))
def test_batch_advisories_equal_frame_by_frame_advisories(seed):
    stamps_ns, outlines, tracks, detections, is_unreliable = recording = generate_recording(seed)
    causes = ["unreliable" if value else None for value in is_unreliable]
    rng = np.random.default_rng(seed)
    members = MemberMasks(rng.random(len(tracks)) < 0.8, rng.random(len(detections)) < 0.8)
    degraded_cells = generate_recording(seed + 100)[2][np.arange(0, 40, 4)]
    margins = BoxMargins(left=0.1, right=0.2, bottom=0.05, size_offset=8, confidence=0.9) if seed % 2 else None
    state_machine = AdvisoryStateMachine(AdvisorySettings(), margins=margins)
    expected = [
        state_machine.update(
            stamp_ns,
            outlines[frame],
            tracks.select_frame(frame).corners,
            detections.select_frame(frame),
            causes[frame],
            MemberMasks(members.tracks[tracks.frame == frame], members.detections[detections.frame == frame]),
            degraded_cells.select_frame(frame).corners,
        )
        for frame, stamp_ns in enumerate(stamps_ns.tolist())
    ]
    codes = compute_advisory_codes(AdvisorySettings(), 1.0, *recording, members, degraded_cells, margins)
    assert list(map(decode_advisory, codes, causes)) == expected
    assert len(set(expected)) == CLEAR_CODE + 1


def compute_final_advisory(corners, is_member=True, margins=None, outline=SQUARE):
    """Return the advisory after one second with a confirmed track at `corners`."""
    state_machine = AdvisoryStateMachine(AdvisorySettings(), margins=margins, zone_name="dock")
    boxes, mask = make_boxes([(corners, 0.9)]), np.array([is_member])
    for frame in range(1, 6):
        advisory = state_machine.update(
            frame * 250_000_000, outline, boxes.corners, boxes, None, MemberMasks(mask, mask)
        )
    return advisory


@pytest.mark.parametrize(
    ("corners", "expected"),
    [
        (TRUCK, (AdvisoryState.CLEAR, "no track in the zone")),
        (OCCLUDER, (AdvisoryState.UNKNOWN, "a nearer object hides the zone")),
        ((90, 0, 310, 240), (AdvisoryState.UNKNOWN, "a nearer object hides the zone")),
    ],
    ids=["inside", "nearer", "inside_and_covering"],
)
def test_non_member_cannot_occupy_zone_but_can_hide_it(corners, expected):
    assert compute_final_advisory(corners, is_member=False) == expected


@pytest.mark.parametrize(
    ("corners", "fixed_state", "fitted_state"),
    [
        ((310, 100, 400, 200), "clear", "occupied"),  # 10 px from the zone; the left margin is 0.2 * 100 px
        ((325, 100, 415, 200), "clear", "clear"),
        ((9, 100, 99, 200), "occupied", "clear"),  # 1 px from it; the right margin is 0
        ((150, 5, 200, 95), "clear", "occupied"),  # 5 px beyond it; the bottom margin is 0.1 * 100 px
    ],
)
def test_fitted_margins_replace_fixed_margin(corners, fixed_state, fitted_state):
    margins = BoxMargins(left=0.2, right=0, bottom=0.1, size_offset=10, confidence=0.9)
    assert compute_final_advisory(corners).state.value == fixed_state
    assert compute_final_advisory(corners, margins=margins).state.value == fitted_state


def test_wide_margin_does_not_skip_thin_zone():
    margins = BoxMargins(left=0, right=0, bottom=0.2, size_offset=0, confidence=0.9)
    outline = np.array([[100.0, 108], [300, 108], [300, 111], [100, 111]])
    assert compute_final_advisory((150, 0, 200, 100), margins=margins, outline=outline).state.value == "occupied"


@pytest.mark.parametrize(
    ("degraded_cell", "expected"),
    [
        ((2, 3), "uucc" + "u" * 8 + "cc"),
        ((0, 3), "uu" + "c" * 12),
        ((2, 7), "uu" + "c" * 12),
        (None, "uucc" + "u" * 8 + "cc"),
    ],
    ids=["inside", "above", "beside", "missing_map"],
)
def test_zone_is_unknown_only_while_degraded_cell_is_inside(degraded_cell, expected):
    healthy_map = np.ones((6, 8), np.float32)  # of cells of 50 x 60 pixels
    faulty_map = None
    if degraded_cell:
        faulty_map = healthy_map.copy()
        faulty_map[degraded_cell] = 0.1
    state_machine, no_boxes = AdvisoryStateMachine(AdvisorySettings()), make_boxes([])
    states = ""
    for frame, health_map in enumerate([healthy_map] * 4 + [faulty_map] * 4 + [healthy_map] * 6):
        cells = find_degraded_cells(health_map, (400, 360), 0.5)
        advisory = state_machine.update(frame * 250_000_000, SQUARE, no_boxes.corners, no_boxes, None, None, cells)
        states += advisory.state.value[0]
    assert states == expected


def test_combined_advisory_is_clear_only_if_a_zone_exists_and_all_are_clear():
    clear, occupied, unknown = (Advisory(state, "cause") for state in AdvisoryState)
    assert combine_advisories({}).state is AdvisoryState.UNKNOWN
    assert combine_advisories({"a": clear, "b": clear}).state is AdvisoryState.CLEAR
    assert combine_advisories({"a": clear, "b": unknown}) == (AdvisoryState.UNKNOWN, "b: cause")
    assert combine_advisories({"a": unknown, "b": occupied}) == (AdvisoryState.OCCUPIED, "b: cause")


def test_warm_up_follows_missing_outline():
    state_machine, no_boxes = AdvisoryStateMachine(AdvisorySettings()), make_boxes([])
    advisories = [
        state_machine.update(frame * 250_000_000, outline, no_boxes.corners, no_boxes, None)
        for frame, outline in enumerate([SQUARE] * 3 + [None] + [SQUARE] * 3)
    ]
    assert "".join(advisory.state.value[0] for advisory in advisories) == "uucuuuc"


@pytest.mark.parametrize("seed", range(20))
def test_clear_requires_uninterrupted_evidence_from_any_start(seed):
    stamps_ns, outlines, tracks, detections, is_unreliable = generate_recording(seed)
    rng = np.random.default_rng(seed + 1000)
    settings = AdvisorySettings(warm_up=rng.choice([0.25, 0.5, 1.5]), hold_gap=rng.choice([0, 1.0]))
    state_machine = AdvisoryStateMachine(settings)
    evidence_start_ns = None  # the first stamp of the current run of consecutive reliable frames with an outline
    clear_count = 0
    for frame, stamp_ns in enumerate(stamps_ns.tolist()):
        is_restarted, has_lost_frames = rng.random(2) < 0.02
        if is_restarted:
            state_machine = AdvisoryStateMachine(settings)
        if has_lost_frames:
            state_machine.restart_warm_up()
        is_continuous = 0 < stamp_ns - stamps_ns[frame - 1] <= 1e9 and not (is_restarted or has_lost_frames)
        outline, corners = outlines[frame], tracks.select_frame(frame).corners
        if outline is None:
            evidence_start_ns = None
        elif evidence_start_ns is None or not is_continuous or is_unreliable[frame]:
            evidence_start_ns = stamp_ns

        cause = "warming up" if is_unreliable[frame] else None
        advisory = state_machine.update(stamp_ns, outline, corners, detections.select_frame(frame), cause)
        if advisory.state.value == "clear":
            clear_count += 1
            assert evidence_start_ns is not None
            assert stamp_ns - evidence_start_ns >= settings.warm_up * 1e9
            assert not is_zone_obstructed(outline, corners)
    assert clear_count > 20
