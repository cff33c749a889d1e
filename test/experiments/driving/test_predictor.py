from dataclasses import replace

import numpy as np
import pytest

from sysuq_ros.cli.main import main
from sysuq_ros.experiments.driving.experiment import evaluate_predictor
from sysuq_ros.experiments.driving.histories import Histories, extract_histories
from sysuq_ros.experiments.driving.predictor import Predictor
from sysuq_ros.experiments.driving.traffic_simulation import FIRST_TRAINING_SEED, generate_scene

PRESENT_FRAME = 12
TRAINING_SCENE_COUNT = 20


@pytest.fixture(scope="module")
def scenes():
    return [generate_scene(seed) for seed in range(6)]


@pytest.fixture(scope="module")
def histories(scenes):
    return extract_first_vehicles(scenes[0])


@pytest.fixture(scope="module")
def trained_predictor(tmp_path_factory):
    model_path = tmp_path_factory.mktemp("predictor") / "predictor.onnx"
    arguments = ["train", "predictor", "--generated", TRAINING_SCENE_COUNT, "--steps", 200, "-o", model_path]
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SystemExit) as exit_info:
        monkeypatch.setattr("sys.argv", ["sysuq", *map(str, arguments)])
        main()
    assert exit_info.value.code == 0
    return Predictor(model_path)


def extract_first_vehicles(scene):
    return Histories.from_scene(scene, np.arange(3), np.full(3, PRESENT_FRAME))


def test_features_are_independent_of_future_frames(scenes, histories):
    poses = scenes[0].poses.copy()
    poses[:, PRESENT_FRAME + 1 :] = 0
    without_future = extract_first_vehicles(replace(scenes[0], poses=poses))
    assert np.array_equal(histories.compute_features(), without_future.compute_features())


def test_zero_control_error_preserves_poses(histories):
    np.testing.assert_allclose(histories.with_control_error(0, 0).past_poses, histories.past_poses)


def test_acceleration_error_shifts_only_present_position(histories):
    shifts = histories.with_control_error(4, 0).past_poses - histories.past_poses
    assert not shifts[:, :-1].any()
    np.testing.assert_allclose(np.linalg.norm(shifts[:, -1, :2], axis=1), 4 * 0.5**2 / 2, rtol=0.01)


def test_turn_rate_error_shifts_present_heading(histories):
    shifts = histories.with_control_error(0, 1).past_poses - histories.past_poses
    np.testing.assert_allclose(shifts[:, -1, 2], 0.5)


def test_trained_predictor_outperforms_constant_velocity(trained_predictor, scenes):
    result = evaluate_predictor(trained_predictor, scenes)
    assert result.ade < result.constant_velocity.ade


def test_trained_predictor_outputs_modes_with_normalized_sigma(trained_predictor, scenes):
    prediction = trained_predictor(extract_histories(scenes, scored_only=True))
    assert prediction.mode_paths.shape[1:] == (6, 2, 25)
    assert all(0 <= sigma.min() < sigma.max() <= 1 for sigma in prediction.sigma.values())


def test_sigma_range_spans_1st_to_99th_training_percentile(trained_predictor):
    training_scenes = [generate_scene(FIRST_TRAINING_SEED + index) for index in range(TRAINING_SCENE_COUNT)]
    for sigma in trained_predictor(extract_histories(training_scenes, scored_only=False)).sigma.values():
        assert [np.mean(sigma == 0), np.mean(sigma == 1)] == pytest.approx([0.01, 0.01], abs=0.001)
