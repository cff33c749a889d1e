import pytest

from sysuq_ros import InputError
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.ros.message_validation import MessageMetadata, MessageValidator


def validate(validator, stamp_s, now_s=100.0, frame_id="camera", publisher_id=0):
    metadata = MessageMetadata(round(stamp_s * NS_PER_SECOND), frame_id, (publisher_id,))
    validator.validate(metadata, round(now_s * NS_PER_SECOND), now_s)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"stamp_s": 98.0}, "2.0 s old"),
        ({"stamp_s": 103.0}, "3.0 s in the future"),
        ({"stamp_s": 0}, "header.stamp is 0"),
        ({"stamp_s": 100.0}, "100.000 s repeats"),
        ({"stamp_s": 99.9}, "99.900 s is older than the previous stamp 100.000 s"),
        ({"stamp_s": 100.1, "publisher_id": 1}, "more than one publisher"),
        ({"stamp_s": 100.1, "frame_id": "rear"}, "'camera' and 'rear'"),
    ],
)
def test_validator_rejects_what_one_live_camera_cannot_send(message, reason):
    validator = MessageValidator(timeout_s=1.0, check_age=True)
    validate(validator, 100.0)
    with pytest.raises(InputError, match=reason):
        validate(validator, **message)


def test_validator_accepts_new_publisher_after_timeout():
    validator = MessageValidator(timeout_s=1.0, check_age=True)
    validate(validator, 100.0)
    validate(validator, 101.1, now_s=101.1, publisher_id=1)


def test_validator_accepts_clock_reset_at_second_message():
    validator = MessageValidator(timeout_s=1.0, check_age=False)
    validate(validator, 100.0)
    with pytest.raises(InputError, match="older"):
        validate(validator, 5.0)
    validate(validator, 5.1)
