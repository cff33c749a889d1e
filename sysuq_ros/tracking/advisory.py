"""A zone's advisory: clear, occupied or unknown. `_step` decides it, for both the node and the evaluator."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sysuq_ros.core.arrays import BoolArray, FloatArray, IntArray
from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.jit import jit
from sysuq_ros.core.settings import Settings
from sysuq_ros.tracking.box_margins import BoxMargins, create_margin_table
from sysuq_ros.tracking.occlusion import compute_occluded_fraction
from sysuq_ros.tracking.outlines import FrameOutlines, clamp_bottoms, is_in_contact, is_within_margins
from sysuq_ros.tracking.zone_names import RUNWAY

NS_PER_S = 1e9
DEFAULT_TIMEOUT_S = 1.0  # a longer interval between two frames is a gap
OCCLUDER_MARGIN_PX = 2.0  # the tolerance for jitter between a nearer object's box and the outline
HOLD_MARGIN_PX = 4.0  # since it was last observed, an object may have moved by its size plus this distance
WARM_UP_SCORE = 0.3  # during the warm-up, a detection with this score may be an object that is not yet confirmed
CONFIDENT_SCORE = 0.6  # a detection with this score holds the alert anywhere in the zone
MAX_OCCLUDED_FRACTION = 0.02  # of the zone's image area; up to this, as from a box's corner, is negligible
MAX_IGNORED_FRACTION = 0.5  # of that area, behind objects that stand in the zone but do not count in it
MAX_DEGRADED_FRACTION = 0.02  # of the zone's image area

NO_OUTLINE_CAUSE = "no fresh outline"
NON_FINITE_CAUSE = "a detection is not finite, so it could be anywhere"
NO_BOXES = np.empty((0, 4))
WHOLE_IMAGE = np.array([[-1e9, -1e9, 1e9, 1e9]])
_ALL_MEMBERS = np.empty(0, bool)  # an empty mask selects every box, which saves an allocation per frame


class AdvisorySettings(Settings):
    warm_up: float = Field(0.5, ge=0, le=60, description="Seconds of an empty zone that clear requires after a gap.")
    hold_score: float = Field(
        0.2, ge=0, le=1, description="Minimum score at which a detection of the intruder holds the alert."
    )
    hold_gap: float = Field(1.0, ge=0, le=60, description="Seconds that the alert lasts after the last detection.")


class AdvisoryState(Enum):
    CLEAR = "clear"
    OCCUPIED = "occupied"
    UNKNOWN = "unknown"


class Advisory(NamedTuple):
    state: AdvisoryState
    cause: str


class ZoneAdvisory(NamedTuple):
    name: str
    advisory: Advisory
    outline: FloatArray | None = None  # the polygon in pixels that the advisory refers to


class MemberMasks(NamedTuple):
    """Which tracks and detections have the zone's classes and size. The others can only hide it."""

    tracks: BoolArray
    detections: BoolArray


# Advisories in compiled code. The codes up to HELD_CODE are occupied, and only CLEAR_CODE is clear.
TRACKED_CODE, HELD_CODE, NO_OUTLINE_CODE, UNRELIABLE_CODE, DEGRADED_CODE, OCCLUDED_CODE, WARM_UP_CODE, CLEAR_CODE = (
    range(8)
)


def _list_advisories(noun: str, location: str) -> dict[int, Advisory]:
    return {
        TRACKED_CODE: Advisory(AdvisoryState.OCCUPIED, f"a track is {location}"),
        HELD_CODE: Advisory(AdvisoryState.OCCUPIED, f"the object {location} has a low score, or was just detected"),
        NO_OUTLINE_CODE: Advisory(AdvisoryState.UNKNOWN, NO_OUTLINE_CAUSE),
        DEGRADED_CODE: Advisory(AdvisoryState.UNKNOWN, f"the detector is blind {location}"),
        OCCLUDED_CODE: Advisory(AdvisoryState.UNKNOWN, f"a nearer object hides {noun}"),
        WARM_UP_CODE: Advisory(AdvisoryState.UNKNOWN, "warming up after a start or a break"),
        CLEAR_CODE: Advisory(AdvisoryState.CLEAR, f"no track {location}"),
    }


_RUNWAY_ADVISORIES = _list_advisories("the runway", "on the runway")
_ZONE_ADVISORIES = _list_advisories("the zone", "in the zone")
NO_ZONE_ADVISORY = Advisory(AdvisoryState.UNKNOWN, "no zone is defined")
ALL_CLEAR_ADVISORY = Advisory(AdvisoryState.CLEAR, "no track in any zone")

# The settings, and the variables that persist between frames.
_CONTEXT_DTYPE = np.dtype(
    [
        ("timeout_ns", "f8"),
        ("warm_up_ns", "f8"),
        ("hold_gap_ns", "f8"),
        ("hold_score", "f8"),
        ("last_stamp_ns", "i8"),
        ("warm_up_start_ns", "i8"),
        ("intruder_stamp_ns", "i8"),
        ("occluder_stamp_ns", "i8"),
        ("degraded_stamp_ns", "i8"),
        ("is_after_gap", "?"),
        ("is_warming_up", "?"),
        ("is_alerting", "?"),
        ("is_occluded", "?"),
        ("is_degraded", "?"),
    ],
    align=True,
)
Context = Any  # a record of _CONTEXT_DTYPE


def decode_advisory(code: int, unknown_cause: str | None, zone_name: str = RUNWAY) -> Advisory:
    """Return the advisory for `code`. `unknown_cause` says why the frame is unreliable or has no outline."""
    if unknown_cause and code in (NO_OUTLINE_CODE, UNRELIABLE_CODE):
        return Advisory(AdvisoryState.UNKNOWN, unknown_cause)
    return (_RUNWAY_ADVISORIES if zone_name == RUNWAY else _ZONE_ADVISORIES)[code]


def combine_advisories(advisories: Mapping[str, Advisory]) -> Advisory:
    """Return the advisory of all zones together, from each zone's by name. It is clear only if each of them is."""
    if len(advisories) == 1 and RUNWAY in advisories:
        return advisories[RUNWAY]
    for state in (AdvisoryState.OCCUPIED, AdvisoryState.UNKNOWN):
        for name, advisory in advisories.items():
            if advisory.state is state:
                return Advisory(state, f"{name}: {advisory.cause}")
    return ALL_CLEAR_ADVISORY if advisories else NO_ZONE_ADVISORY


def find_degraded_cells(
    health_map: NDArray[np.float32] | None, image_size: tuple[int, int] | None, limit: float | None
) -> FloatArray:
    """Return the corners in pixels of the cells of `health_map` under `limit`, which is None without maps.

    If a frame lacks the map, nothing shows that the detector can see, so the whole image is blind.
    """
    if limit is None:
        return NO_BOXES
    if health_map is None or image_size is None:
        return WHOLE_IMAGE
    rows, columns = np.nonzero(health_map < limit)
    cell_size = np.divide(image_size, health_map.shape[::-1])
    return np.column_stack((columns, rows, columns + 1, rows + 1)) * np.tile(cell_size, 2)


def format_monitor_cause(cause: str | None) -> str:
    return f"the monitor's flag is true: {cause}" if cause else "the monitor's flag is true"


class AdvisoryStateMachine:
    """Decides one zone's advisory frame by frame. Clear requires positive evidence; occupied overrides unknown."""

    def __init__(
        self,
        settings: AdvisorySettings,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        margins: BoxMargins | None = None,
        zone_name: str = RUNWAY,
    ) -> None:
        self._context = _create_context(settings, timeout_s)
        self._margins = create_margin_table(margins)
        self._zone_name = zone_name
        self._intruder_corners = NO_BOXES
        self.update(0, None, NO_BOXES, Boxes.from_columns([], []), None)  # compile before the first frame
        self.is_obstructed(np.zeros((3, 2)), NO_BOXES)
        self.restart_warm_up()

    def restart_warm_up(self) -> None:
        """Record that frames were lost, so that the next frame starts a warm-up."""
        self._context["is_after_gap"] = True

    def update(
        self,
        stamp_ns: int,
        outline: FloatArray | None,
        track_corners: FloatArray,
        detections: Boxes,
        unknown_cause: str | None,
        members: MemberMasks | None = None,
        degraded_cells: FloatArray = NO_BOXES,
    ) -> Advisory:
        """Return the advisory of one frame.

        `track_corners` holds all tracks that may raise the alert, in the zone or not. `unknown_cause` says why the
        frame is unreliable or has no outline. Without `members`, every box counts in the zone.
        """
        code, self._intruder_corners = _step(
            self._context,
            self._margins,
            self._intruder_corners,
            stamp_ns,
            bool(unknown_cause),
            np.empty((0, 2)) if outline is None else _to_kernel_array(outline),
            degraded_cells,
            _to_kernel_array(track_corners),
            members.tracks if members else _ALL_MEMBERS,
            _to_kernel_array(detections.corners),
            members.detections if members else _ALL_MEMBERS,
            _to_kernel_array(detections.score),
        )
        return decode_advisory(code, unknown_cause, self._zone_name)

    def is_obstructed(self, outline: FloatArray, corners: FloatArray, member_mask: BoolArray | None = None) -> bool:
        """Return whether tracks at `corners` alone prevent a clear advisory for `outline`."""
        mask = _ALL_MEMBERS if member_mask is None else member_mask
        return _is_obstructed(_to_kernel_array(corners), mask, _to_kernel_array(outline), self._margins)


def compute_advisory_codes(
    settings: AdvisorySettings,
    timeout_s: float,
    stamps_ns: IntArray,
    outlines: FrameOutlines,
    tracks: Boxes,
    detections: Boxes,
    is_unreliable: BoolArray,
    members: MemberMasks | None = None,
    degraded_cells: Boxes | None = None,
    margins: BoxMargins | None = None,
) -> IntArray:
    """Return the code of an AdvisoryStateMachine's advisory for each frame of a recording."""
    if degraded_cells is None:
        degraded_cells = Boxes.from_columns([], [])
    return _replay_frames(
        _create_context(settings, timeout_s),
        create_margin_table(margins),
        stamps_ns,
        is_unreliable,
        outlines.points,
        outlines.spans,
        degraded_cells.corners,
        degraded_cells.get_frame_offsets(len(stamps_ns)),
        _to_kernel_array(clamp_bottoms(tracks.corners, outlines.max_y)),
        members.tracks if members else np.ones(len(tracks), bool),
        tracks.get_frame_offsets(len(stamps_ns)),
        _to_kernel_array(clamp_bottoms(detections.corners, outlines.max_y)),
        members.detections if members else np.ones(len(detections), bool),
        _to_kernel_array(detections.score),
        detections.get_frame_offsets(len(stamps_ns)),
    )


def _to_kernel_array(values: FloatArray) -> FloatArray:
    """Return `values` as a writable C-contiguous float64 array, because any other type would be compiled anew."""
    if values.dtype == np.float64 and values.flags.carray:
        return np.asarray(values)
    return np.array(values, np.float64, order="C")


def _create_context(settings: AdvisorySettings, timeout_s: float) -> Context:
    context = np.zeros(1, _CONTEXT_DTYPE)[0]
    context["timeout_ns"] = timeout_s * NS_PER_S
    context["warm_up_ns"] = settings.warm_up * NS_PER_S
    context["hold_gap_ns"] = settings.hold_gap * NS_PER_S
    context["hold_score"] = settings.hold_score
    context["is_after_gap"] = True
    return context


@jit
def _replay_frames(
    context: Context,
    margins: FloatArray,
    stamps_ns: IntArray,
    is_unreliable: BoolArray,
    outline_points: FloatArray,
    outline_spans: IntArray,
    degraded_cells: FloatArray,
    degraded_offsets: IntArray,
    track_corners: FloatArray,
    track_members: BoolArray,
    track_offsets: IntArray,
    detection_corners: FloatArray,
    detection_members: BoolArray,
    scores: FloatArray,
    detection_offsets: IntArray,
) -> IntArray:
    codes = np.empty(len(stamps_ns), np.int64)
    intruder_corners = np.empty((0, 4))
    for frame, stamp_ns in enumerate(stamps_ns):
        track_rows = slice(track_offsets[frame], track_offsets[frame + 1])
        detection_rows = slice(detection_offsets[frame], detection_offsets[frame + 1])
        codes[frame], intruder_corners = _step(
            context,
            margins,
            intruder_corners,
            stamp_ns,
            is_unreliable[frame],
            outline_points[outline_spans[frame, 0] : outline_spans[frame, 1]],
            degraded_cells[degraded_offsets[frame] : degraded_offsets[frame + 1]],
            track_corners[track_rows],
            track_members[track_rows],
            detection_corners[detection_rows],
            detection_members[detection_rows],
            scores[detection_rows],
        )
    return codes


@jit
def _step(
    context: Context,
    margins: FloatArray,
    intruder_corners: FloatArray,
    stamp_ns: int,
    is_unreliable: bool,
    polygon: FloatArray,
    degraded_cells: FloatArray,
    track_corners: FloatArray,
    track_members: BoolArray,
    detection_corners: FloatArray,
    detection_members: BoolArray,
    scores: FloatArray,
) -> tuple[int, FloatArray]:
    """Return one frame's advisory code and the intruders' last boxes. `polygon` is empty without an outline."""
    if stamp_ns < context.last_stamp_ns:
        context.is_alerting = context.is_occluded = context.is_degraded = False
    context.is_after_gap |= not 0 < stamp_ns - context.last_stamp_ns <= context.timeout_ns
    context.last_stamp_ns = stamp_ns
    if len(polygon) == 0:
        context.is_after_gap = True  # the zone is not observed, and the frame may also be unreliable
        return NO_OUTLINE_CODE, intruder_corners

    has_degraded_cell = _is_degraded(degraded_cells, polygon)
    if has_degraded_cell:
        context.is_degraded = True
        context.degraded_stamp_ns = stamp_ns
    elif stamp_ns - context.degraded_stamp_ns > context.hold_gap_ns:
        context.is_degraded = False

    has_occluder = _is_occluding(track_corners, track_members, None, 0.0, polygon, margins) or _is_occluding(
        detection_corners, detection_members, scores, _get_min_occluder_score(context), polygon, margins
    )
    if has_occluder:
        context.is_occluded = True
        context.occluder_stamp_ns = stamp_ns
    elif stamp_ns - context.occluder_stamp_ns > context.hold_gap_ns:
        context.is_occluded = False

    if (
        context.is_after_gap
        or is_unreliable
        or has_degraded_cell
        or has_occluder  # an object behind it has had no time to be confirmed
        or (context.is_warming_up and _has_unconfirmed_object(detection_corners, detection_members, scores, polygon))
    ):
        context.warm_up_start_ns = stamp_ns
    context.is_after_gap = False
    context.is_warming_up = stamp_ns - context.warm_up_start_ns < context.warm_up_ns

    observed_corners = _select_boxes(track_corners, _get_intruder_mask(track_corners, track_members, polygon, margins))
    is_tracked = len(observed_corners) > 0
    if context.is_alerting and not is_tracked:
        hold_mask = _get_hold_mask(
            detection_corners, detection_members, scores, polygon, intruder_corners, context.hold_score
        )
        observed_corners = _select_boxes(detection_corners, hold_mask)
    if len(observed_corners):
        context.is_alerting = True
        context.intruder_stamp_ns = stamp_ns
        intruder_corners = observed_corners
    elif stamp_ns - context.intruder_stamp_ns > context.hold_gap_ns:
        context.is_alerting = False

    if context.is_alerting:
        return TRACKED_CODE if is_tracked else HELD_CODE, intruder_corners
    if is_unreliable:
        return UNRELIABLE_CODE, intruder_corners
    if context.is_degraded:
        return DEGRADED_CODE, intruder_corners
    if context.is_occluded:
        return OCCLUDED_CODE, intruder_corners
    return WARM_UP_CODE if context.is_warming_up else CLEAR_CODE, intruder_corners


@jit
def _is_member(members: BoolArray, box: int) -> bool:
    return len(members) == 0 or bool(members[box])


@jit
def _is_obstructed(corners: FloatArray, members: BoolArray, polygon: FloatArray, margins: FloatArray) -> bool:
    is_occupied = len(_select_boxes(corners, _get_intruder_mask(corners, members, polygon, margins))) > 0
    return is_occupied or _is_occluding(corners, members, None, 0.0, polygon, margins)


@jit
def _get_intruder_mask(corners: FloatArray, members: BoolArray, polygon: FloatArray, margins: FloatArray) -> BoolArray:
    mask = np.empty(len(corners), np.bool_)
    for box in range(len(corners)):
        mask[box] = _is_member(members, box) and is_within_margins(corners[box], polygon, margins)
    return mask


@jit
def _is_degraded(degraded_cells: FloatArray, polygon: FloatArray) -> bool:
    if len(degraded_cells) == 0:
        return False
    mask = np.ones(len(degraded_cells), np.bool_)
    return compute_occluded_fraction(degraded_cells, mask, polygon, 0.0) > MAX_DEGRADED_FRACTION


@jit
def _get_min_occluder_score(context: Context) -> float:
    """Return the score at which a detection hides the zone. As for the alert, it never ends a clear state."""
    if context.is_occluded or context.is_alerting:
        return float(context.hold_score)
    return WARM_UP_SCORE if context.is_after_gap or context.is_warming_up else np.inf


@jit
def _is_occluding(
    corners: FloatArray,
    members: BoolArray,
    scores: FloatArray | None,
    min_score: float,
    polygon: FloatArray,
    margins: FloatArray,
) -> bool:
    """Return whether the boxes with at least `min_score`, or all if `scores` is None, together hide `polygon`."""
    is_outside = np.zeros(len(corners), np.bool_)
    is_ignored = np.zeros(len(corners), np.bool_)
    for box in range(len(corners)):
        if scores is None or scores[box] >= min_score:
            is_outside[box] = not is_within_margins(corners[box], polygon, margins)
            is_ignored[box] = not _is_member(members, box)
    return (
        compute_occluded_fraction(corners, is_outside, polygon, OCCLUDER_MARGIN_PX) > MAX_OCCLUDED_FRACTION
        or compute_occluded_fraction(corners, is_ignored, polygon, OCCLUDER_MARGIN_PX) > MAX_IGNORED_FRACTION
    )


@jit
def _has_unconfirmed_object(corners: FloatArray, members: BoolArray, scores: FloatArray, polygon: FloatArray) -> bool:
    has_object = False
    for box, score in enumerate(scores):
        has_object |= score >= WARM_UP_SCORE and _is_member(members, box) and is_in_contact(corners[box], polygon, 0.0)
    return has_object


@jit
def _get_hold_mask(
    corners: FloatArray,
    members: BoolArray,
    scores: FloatArray,
    polygon: FloatArray,
    intruder_corners: FloatArray,
    hold_score: float,
) -> BoolArray:
    """Return which detections hold the alert. Low-confidence clutter elsewhere would hold it after the object left."""
    mask = np.zeros(len(scores), np.bool_)
    for box, score in enumerate(scores):
        if score >= CONFIDENT_SCORE or (score >= hold_score and _is_near(corners[box], intruder_corners)):
            mask[box] = _is_member(members, box) and is_in_contact(corners[box], polygon, 0.0)
    return mask


@jit
def _is_near(corners: FloatArray, intruder_corners: FloatArray) -> bool:
    """Return whether the bottom centre of `corners` is within one box size of that of any of `intruder_corners`."""
    is_near = False
    for left, top, right, bottom in intruder_corners:
        offset_x = abs(corners[0] + corners[2] - left - right) / 2
        offset_y = abs(corners[3] - bottom)
        is_near |= offset_x < right - left + HOLD_MARGIN_PX and offset_y < bottom - top + HOLD_MARGIN_PX
    return is_near


@jit
def _select_boxes(corners: FloatArray, mask: BoolArray) -> FloatArray:
    """Return `corners[mask]`, which numba is slow to compile."""
    selected = np.empty_like(corners)
    count = 0
    for box in range(len(corners)):
        if mask[box]:
            for side in range(4):
                selected[count, side] = corners[box, side]
            count += 1
    return selected[:count]
