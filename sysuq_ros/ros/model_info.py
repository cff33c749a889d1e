"""The model behind a topic, as JSON in a transient-local std_msgs/String on `<topic>/model_info`."""

from collections.abc import Callable

from rclpy.serialization import deserialize_message
from std_msgs.msg import String

from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.settings import Settings
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.ports import InputPort, OutputPort
from sysuq_ros.ros.qos import create_qos_profile
from sysuq_ros.ros.subscription import ReceivedMessage

TOPIC_SUFFIX = "/model_info"


class ModelInfo(Settings):
    provenance: Provenance = Provenance()
    has_mapped_scores: bool = False


def publish_model_info(node: BaseNode, output: OutputPort, model_info: ModelInfo) -> None:
    """Publish `model_info` for `output`, from now until the node's cleanup."""
    publisher = node.host.create_topic_publisher(
        String,
        output.topic + TOPIC_SUFFIX,
        lambda value: String(data=value.model_dump_json(exclude_defaults=True)),
        create_qos_profile(lossless=False, depth=1, is_latched=True),
        retains_message=True,
    )
    node.host.resources.callback(publisher.close)
    publisher.publish(model_info)
    # A listener that was already active in this process is connected only at the activation.
    node.add_start_callback(lambda: publisher.publish(model_info))


def get_local_model_info(node: BaseNode, port: InputPort) -> ModelInfo | None:
    """Return the information on `port`'s topic, if a configured node of this process publishes it."""
    publishers = node.host.process.bus.get_topic(port.topic + TOPIC_SUFFIX).publishers
    return publishers[0].retained_message if publishers else None


def subscribe_model_info(node: BaseNode, port: InputPort, callback: Callable[[ModelInfo], None]) -> None:
    """Call `callback` under the node's lock with the information on `port`'s topic, and again at each activation."""

    def on_model_info(model_info: ModelInfo) -> None:
        with node.lock:
            callback(model_info)

    def on_received(message: ReceivedMessage) -> None:
        try:
            model_info = ModelInfo.model_validate_json(deserialize_message(message.data, String).data)
        except (ValueError, RuntimeError):  # another program's topic of the same name
            return
        on_model_info(model_info)

    node.add_listener(port.topic + TOPIC_SUFFIX, (String,), on_received, on_model_info, is_latched=True)
