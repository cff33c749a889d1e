"""A constant-velocity Kalman filter on each of centre x, centre y, width and height.

Every noise is proportional to the box's size, so the size cancels out of the gain. The two axes of the centre
then share one 2 x 2 covariance, as do the two of the size.
"""

from sysuq_ros.core.arrays import FloatArray, IntArray, RecordArray
from sysuq_ros.core.jit import jit_inline
from sysuq_ros.tracking.state import Config, Covariance, Track

X, Y, WIDTH, HEIGHT = range(4)

MIN_SIZE_PX = 0.1  # the size of a shrinking box that coasts must stay positive
INITIAL_VELOCITY_NOISE_S = 9.0  # a new track's velocity variance, in seconds of process noise
SIZE_RESIDUAL_NOISE_GAIN = 50.0  # R is multiplied by 1 + gain (relative change of size)^2, for partial occlusion
MIN_RESIDUAL_SCALE_PX = 8.0  # the size of a smaller box is too coarse to show a relative change
CAMERA_MOTION_GAIN = 0.85  # the fraction of the matched tracks' common shift that is applied to all tracks
CAMERA_VARIANCE_FLOOR = 1e-3  # in squared box sizes, so that one low-variance track cannot dominate that shift

Measurement = tuple[float, float, float, float]  # X, Y, WIDTH, HEIGHT


@jit_inline
def get_measurement(boxes: FloatArray, box: int) -> Measurement:
    left, top, right, bottom = boxes[box, 0], boxes[box, 1], boxes[box, 2], boxes[box, 3]
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


@jit_inline
def write_corners(track: Track, corners: FloatArray) -> None:
    for axis in (X, Y):
        half_size = max(track.position[WIDTH + axis], MIN_SIZE_PX) / 2
        corners[axis] = track.position[axis] - half_size
        corners[axis + 2] = track.position[axis] + half_size


@jit_inline
def initialize_filter(track: Track, measurement: Measurement, config: Config) -> None:
    for axis in range(4):
        track.position[axis] = measurement[axis]
        track.velocity[axis] = 0.0
    _initialize_covariance(track.centre_covariance, config.centre_noise, config.measurement_variance)
    _initialize_covariance(track.size_covariance, config.size_noise, config.measurement_variance)


@jit_inline
def _initialize_covariance(covariance: Covariance, process_noise: Covariance, measurement_variance: float) -> None:
    covariance.position = measurement_variance
    covariance.cross = 0.0
    covariance.velocity = INITIAL_VELOCITY_NOISE_S * process_noise.velocity


@jit_inline
def predict_state(track: Track, dt: float, config: Config) -> None:
    """Apply x = F x, with F = [[1, dt], [0, 1]]."""
    if track.detection_index < 0:  # a box shrinks as its object becomes occluded, which must not be extrapolated
        track.velocity[WIDTH] = 0.0
        track.velocity[HEIGHT] = 0.0
    for axis in range(4):
        track.position[axis] += dt * track.velocity[axis]
    _predict_covariance(track.centre_covariance, config.centre_noise, dt)
    _predict_covariance(track.size_covariance, config.size_noise, dt)


@jit_inline
def _predict_covariance(covariance: Covariance, process_noise: Covariance, dt: float) -> None:
    """Apply P = F P F' + Q(dt)."""
    covariance.position += dt * (2 * covariance.cross + dt * (covariance.velocity + dt * process_noise.position))
    covariance.cross += dt * (covariance.velocity + dt * process_noise.cross)
    covariance.velocity += dt * process_noise.velocity


@jit_inline
def correct_state(track: Track, measurement: Measurement, score: float, config: Config) -> None:
    """Apply the measurement update, with a variance R that grows with a low `score` and with a change of size."""
    size_residual = 0.0
    for axis in (WIDTH, HEIGHT):
        size = track.position[axis]
        size_residual += ((measurement[axis] - size) / max(size, MIN_RESIDUAL_SCALE_PX)) ** 2
    score_factor = (1 + config.low_score_noise * (1 - score)) ** 2
    variance = config.measurement_variance * score_factor * (1 + SIZE_RESIDUAL_NOISE_GAIN * size_residual)
    _correct_axes(track, (X, Y), track.centre_covariance, measurement, variance)
    _correct_axes(track, (WIDTH, HEIGHT), track.size_covariance, measurement, variance)


@jit_inline
def _correct_axes(
    track: Track, axes: tuple[int, int], covariance: Covariance, measurement: Measurement, variance: float
) -> None:
    """Apply K = P H' / (H P H' + R), x += K (z - H x) and P = (I - K H) P, with H = [1, 0] and R = `variance`."""
    innovation_variance = covariance.position + variance
    position_gain = covariance.position / innovation_variance
    velocity_gain = covariance.cross / innovation_variance
    for axis in axes:
        residual = measurement[axis] - track.position[axis]
        track.position[axis] += position_gain * residual
        track.velocity[axis] += velocity_gain * residual
    covariance.velocity -= velocity_gain * covariance.cross
    covariance.cross *= 1 - position_gain
    covariance.position *= 1 - position_gain


@jit_inline
def compensate_camera_motion(tracks: RecordArray, boxes: FloatArray, track_rows: IntArray) -> None:
    """Shift all `tracks`, matched or not, by the inverse-variance mean of the matched tracks' residuals."""
    shift_x = shift_y = total_weight = 0.0
    match_count = 0
    for box in range(len(track_rows)):
        if track_rows[box] >= 0:
            track = tracks[track_rows[box]]
            measurement = get_measurement(boxes, box)
            relative_variance = CAMERA_VARIANCE_FLOOR + track.centre_covariance.position
            weight = 1 / (max(track.position[HEIGHT], MIN_SIZE_PX) ** 2 * relative_variance)
            shift_x += weight * (measurement[X] - track.position[X])
            shift_y += weight * (measurement[Y] - track.position[Y])
            total_weight += weight
            match_count += 1
    if match_count > 1 and total_weight > 0:  # with one object, its motion is indistinguishable from the camera's
        gain = CAMERA_MOTION_GAIN * (1 - 1 / match_count) / total_weight
        for row in range(len(tracks)):
            tracks[row].position[X] += gain * shift_x
            tracks[row].position[Y] += gain * shift_y
