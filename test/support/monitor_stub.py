"""The outputs of a monitor and a tracker, for the in-process tests of the nodes that only observe them."""

from std_msgs.msg import Bool

from sysuq_ros.monitor.reading import Reading, ReadingLimits
from sysuq_ros.ros.conversions import AdvisoryMessage, ReadingMessage, encode_advisory, encode_reading
from sysuq_ros.ros.ports import StampedMessage
from sysuq_ros.tracking.advisory import Advisory, ZoneAdvisory

LIMITS = ReadingLimits(set_size=1.9, health=0.75)
NOMINAL = Reading(0, [], 1.0, 1.2, 0.001, health=0.95)
WARM_UP = Reading(0, [], 1.0, 1.2, 1.0, out_of_calibration=True, cause="warming up", health=0.0, warming_up=True)
ALARM = Reading(0, [], 1.0, 1.2, 1.0, out_of_calibration=True, cause="low health: the image looks noisy", health=0.17)


def send_flag(local_nodes, value):
    local_nodes.send("out_of_calibration", Bool(data=value))


def send_reading(local_nodes, reading, limits=LIMITS, flag=None):
    """Send `flag`, by default that of `reading`, and then `reading`, in the monitor's order."""
    send_flag(local_nodes, reading.out_of_calibration if flag is None else flag)
    message = StampedMessage(local_nodes.now_ns, "camera", ReadingMessage(reading, limits))
    local_nodes.send("reading", encode_reading(message))


def send_advisory(local_nodes, state, cause="a test"):
    zones = [ZoneAdvisory("runway", Advisory(state, cause))]
    message = StampedMessage(local_nodes.now_ns, "camera", AdvisoryMessage.from_zones(zones))
    local_nodes.send("advisory", encode_advisory(message))
