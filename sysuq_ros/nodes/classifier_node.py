"""classifier_node: publishes every class's probability for each image."""

from vision_msgs.msg import Classification

from sysuq_ros.messages.classifications import encode_classification
from sysuq_ros.nodes.inference_node import InferenceNode
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.ports import OutputPort, StampedMessage


class ClassifierNode(InferenceNode):
    def __init__(self, host: ManagedNode) -> None:
        super().__init__(host, "classifier")

    def create_output(self) -> OutputPort:
        return OutputPort(self, "classification", Classification, lambda message: encode_classification(*message))

    def publish_result(self, message: StampedMessage) -> None:
        probabilities = message.value.tolist()
        class_names = self.model.classes or map(str, range(len(probabilities)))
        self.output.publish(message._replace(value=dict(zip(class_names, probabilities, strict=True))))
