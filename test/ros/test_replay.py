from pathlib import Path

import pytest
from support.manual import REPOSITORY_ROOT

from sysuq_ros import InputError
from sysuq_ros.ros.replay import ReplayController, ReplayStep, build_player_command, count_bag_messages

BAG = str(REPOSITORY_ROOT / "bags/noon_truck_crossing")
PLAYER_OPTIONS = {
    "bag": BAG,
    "topics": ["/camera", "/runway"],
    "rate": "1.0",
    "delay": "2",
    "overrides_path": Path("qos.yaml"),
}


@pytest.fixture
def controller():
    """A controller whose player is running."""
    controller = ReplayController()
    assert controller.on_nodes_active() is ReplayStep.PLAY
    return controller


def test_player_command_waits_for_acknowledgements():
    assert " ".join(build_player_command(**PLAYER_OPTIONS)) == (
        f"ros2 bag play {BAG} --clock 100 --rate 1.0 --disable-keyboard-controls --qos-profile-overrides-path qos.yaml "
        "--wait-for-all-acked 0 --delay 2 --topics /camera /runway"
    )


def test_player_command_omits_zero_delay():
    assert "--delay" not in build_player_command(**PLAYER_OPTIONS | {"delay": "0"})


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"bag": "no such bag"}, "no such bag does not exist: check bag:="),
        ({"topics": ["camera"]}, "'camera' is not a full name"),
        ({"rate": "0"}, "rate:=0 .* above 0"),
        ({"rate": "fast"}, "rate:=fast .* above 0"),
        ({"delay": "-1"}, "delay:=-1 .* from 0 up"),
        ({"delay": "inf"}, "delay:=inf .* from 0 up"),
    ],
)
def test_player_command_rejects_invalid_argument(options, expected_error):
    with pytest.raises(InputError, match=expected_error):
        build_player_command(**PLAYER_OPTIONS | options)


def test_bag_message_count_is_zero_without_topic_or_metadata():
    assert count_bag_messages(BAG, "/image_raw/compressed") == 54
    assert count_bag_messages(BAG, "/other") == count_bag_messages(str(REPOSITORY_ROOT), "/runway") == 0


def test_replay_drains_pipeline_and_then_shuts_down(controller):
    assert controller.on_player_exit(0) is ReplayStep.DRAIN
    assert controller.on_pipeline_exit(0) is ReplayStep.SHUT_DOWN


def test_replay_fails_if_player_exits_with_error(controller):
    with pytest.raises(InputError, match="failed with exit code 1"):
        controller.on_player_exit(1)


def test_replay_fails_if_player_logs_error(controller):
    controller.on_player_output("[ERROR] [rosbag2_player]: Failed to play: database disk image is malformed")
    with pytest.raises(InputError, match="could not send the whole bag"):
        controller.on_player_exit(0)


def test_replay_fails_at_end_if_pipeline_restarted(controller):
    assert controller.on_pipeline_exit(-9) is None
    with pytest.raises(InputError, match="exited with code -9"):
        controller.on_player_exit(0)


def test_replay_fails_if_pipeline_exits_before_playback():
    with pytest.raises(InputError, match="exited with code 1"):
        ReplayController().on_pipeline_exit(1)


def test_replay_fails_if_pipeline_crashes_while_draining(controller):
    controller.on_player_exit(0)
    with pytest.raises(InputError, match="exited with code 1"):
        controller.on_pipeline_exit(1)
