import cv2
import numpy as np
import pytest
from matplotlib.path import Path
from scipy.spatial.transform import Rotation

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import validate_settings
from sysuq_ros.messages.camera_info import CameraInfo, decode_camera_info, encode_camera_info
from sysuq_ros.messages.definitions import CAMERA_INFO, load_typestore
from sysuq_ros.tracking.ground_camera import CameraPose, CameraSettings, GroundCamera
from sysuq_ros.tracking.lens import Lens, read_camera_file

MATRIX = np.array([[420.0, 0, 322], [0, 415, 236], [0, 0, 1]])
PROJECTION = (360.0, 0, 319.5, 0, 0, 360, 239.5, 0, 0, 0, 1, 0)
DISTORTIONS = {
    "": (),
    "plumb_bob": (-0.28, 0.09, 0.002, -0.001, -0.005),
    "rational_polynomial": (0.5, -0.1, 0.001, 0.002, 0.01, 0.8, -0.05, 0.02),
    "equidistant": (-0.03, 0.01, -0.004, 0.001),
}
LEVEL_POSE = CameraPose(0.5, 0, 1.5, 0, 0, 0)


def make_info(model="", **changes):
    info = CameraInfo("camera", 640, 480, model, DISTORTIONS[model], tuple(MATRIX.ravel()), projection=PROJECTION)
    return info._replace(**changes)


def generate_pose(rng):
    return CameraPose(*rng.uniform((-1, -1, 0.5, -0.3, 0.1, -0.4), (1, 1, 3, 0.3, 0.7, 0.4)))


def project_with_opencv(model, pose, ground_points):
    """Return the pixels, and the mask of the points that are within 50 degrees of the optical axis."""
    offsets = np.column_stack((ground_points, np.zeros(len(ground_points)))) - pose[:3]
    forward, left, up = Rotation.from_euler("xyz", pose[3:]).inv().apply(offsets).T  # REP 103's fixed axes
    rays = np.column_stack((-left, -up, forward))[None]
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    pixels, _ = project(rays, np.zeros(3), np.zeros(3), MATRIX, np.array(DISTORTIONS[model] or (0.0,) * 4))
    return pixels.reshape(-1, 2) + 0.5, np.hypot(left, up) < 1.2 * forward


@pytest.mark.parametrize("model", DISTORTIONS)
@pytest.mark.parametrize("seed", range(3))
def test_ground_camera_matches_opencv(model, seed):
    rng = np.random.default_rng(seed)
    pose = generate_pose(rng)
    camera, points = GroundCamera(Lens(make_info(model)), pose), rng.uniform((0, -8), (15, 8), (500, 2))
    pixels, is_in_view = project_with_opencv(model, pose, points)
    assert is_in_view.sum() > 100
    points, pixels = points[is_in_view], pixels[is_in_view]
    np.testing.assert_allclose(camera.project_points(np.pad(points, ((0, 0), (0, 1)))), pixels, atol=1e-6)
    np.testing.assert_allclose(camera.locate_pixels(pixels), points, atol=1e-3)


@pytest.mark.parametrize("model", DISTORTIONS)
@pytest.mark.parametrize("seed", range(5))
def test_projected_polygon_contains_exactly_the_pixels_of_zone(model, seed):
    """The zone is concave and surrounds the camera, so parts of it are behind it and beyond the lens model's range."""
    rng = np.random.default_rng(seed)
    camera = GroundCamera(Lens(make_info(model)), generate_pose(rng))
    angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
    polygon = (2, 0) + rng.uniform(2, 9, (9, 1)) * np.column_stack((np.cos(angles), np.sin(angles)))
    pixels = rng.uniform(0, (640, 480), (4000, 2))
    expected = Path(polygon).contains_points(camera.locate_pixels(pixels))
    assert expected.sum() > 100
    assert (Path(camera.project_polygon(polygon)).contains_points(pixels) != expected).sum() <= 2


def test_distance_matches_closed_form_and_is_infinite_above_horizon():
    camera = GroundCamera(Lens(make_info()), LEVEL_POSE)
    corners = np.array([[312.5, 0, 332.5, 236.5 + rows] for rows in (83, 0, -20)])
    np.testing.assert_allclose(camera.compute_distances(corners), [0.5 + 1.5 * 415 / 83, np.inf, np.inf])


def test_visible_fraction_excludes_ground_below_image_and_behind_camera():
    camera = GroundCamera(Lens(make_info()), LEVEL_POSE)
    nearest_x = 0.5 + 1.5 * 415 / (480 - 236.5)
    corridor = np.array([[-2.0, -0.5], [8, -0.5], [8, 0.5], [-2, 0.5]])
    assert camera.compute_visible_fraction(corridor) == pytest.approx((8 - nearest_x) / 10)
    assert len(camera.project_polygon(corridor - (9, 0))) == 0


def test_lens_applies_binning_and_region_of_interest():
    points = np.array([[0.1, -0.2], [0.3, 0.25]])
    lens = Lens(make_info("plumb_bob", binning=(2, 2), roi=(100, 40, 400, 500)))
    assert lens.image_size == (250, 200)
    np.testing.assert_allclose(lens.project(points), (Lens(make_info("plumb_bob")).project(points) - (100, 40)) / 2)


def test_rectified_camera_locates_same_point_as_raw_camera():
    rotation = Rotation.from_euler("xyz", (0.02, -0.03, 0.01)).as_matrix()
    info = make_info("plumb_bob", rectification=tuple(rotation.ravel()))
    raw_pixels = np.array([[[250.0, 350]], [[400, 300]]])
    rectified_pixels = cv2.undistortPoints(
        raw_pixels, MATRIX, np.array(info.distortion), R=rotation, P=np.reshape(PROJECTION, (3, 4))
    )
    np.testing.assert_allclose(
        GroundCamera(Lens(info, is_rectified=True), LEVEL_POSE).locate_pixels(rectified_pixels[:, 0] + 0.5),
        GroundCamera(Lens(info), LEVEL_POSE).locate_pixels(raw_pixels[:, 0] + 0.5),
        atol=1e-3,
    )


def test_camera_info_matches_rosbags_in_both_formats():
    info = make_info("plumb_bob", binning=(2, 2), roi=(100, 40, 400, 500))
    store, data = load_typestore(), encode_camera_info(5, info)
    message = store.deserialize_cdr(data, CAMERA_INFO)
    assert (message.width, message.k[2], message.roi.x_offset, message.roi.width) == (640, 322, 100, 500)
    assert decode_camera_info(bytes(store.serialize_cdr(message, CAMERA_INFO))) == info
    assert decode_camera_info(bytes(store.cdr_to_ros1(data, CAMERA_INFO)), ros1=True) == info


def test_camera_file_equals_camera_info(tmp_path):
    info = make_info("plumb_bob", frame_id="")
    keys = ("distortion_coefficients", "camera_matrix", "rectification_matrix", "projection_matrix")
    lines = [f"{key}: {{data: {list(map(float, values))}}}" for key, values in zip(keys, info[4:], strict=False)]
    path = tmp_path / "camera.yaml"
    path.write_text("\n".join(["image_width: 640", "image_height: 480", "distortion_model: plumb_bob", *lines]))
    assert read_camera_file(path) == info
    path.write_text("image_width: 640")
    with pytest.raises(InputError, match="no key 'image_height'"):
        read_camera_file(path)


@pytest.mark.parametrize(
    ("changes", "image_size", "expected_error"),
    [
        ({"camera_matrix": (0,) * 9}, None, "calibrate the camera"),
        ({"distortion_model": "plum_bob"}, None, "did you mean 'plumb_bob'"),
        ({"distortion": (np.nan,)}, None, "finite coefficients"),
        ({}, (1280, 960), "640 x 480 pixels, and the boxes are in 1280 x 960"),
    ],
)
def test_create_camera_rejects_unusable_camera_info(changes, image_size, expected_error):
    with pytest.raises(InputError, match=expected_error):
        CameraSettings(camera_pose=LEVEL_POSE).create_camera(make_info("plumb_bob", **changes), image_size)


@pytest.mark.parametrize(
    ("pose", "expected_error"),
    [([0, 0, 1], "has 3 values"), ([0, 0, 0, 0, 0, 0], "height above the ground"), ("0,0,1,0,10,0", "give radians")],
)
def test_camera_settings_reject_invalid_pose(pose, expected_error):
    with pytest.raises(InputError, match=expected_error):
        validate_settings(CameraSettings, {"camera_pose": pose}, "")
