"""detector_node: publishes the detections of each image."""

import time
from collections.abc import Iterator
from math import inf
from pathlib import Path

from pydantic import Field

from sysuq_ros.core.settings import Settings
from sysuq_ros.inference.origins import check_origins
from sysuq_ros.nodes.inference_node import InferenceNode
from sysuq_ros.ros.detection_ports import EXAMPLE_BOXES, create_box_output
from sysuq_ros.ros.diagnostics import OK, RECENT_WINDOW_S, WARN, Status
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.model_info import ModelInfo, publish_model_info
from sysuq_ros.ros.ports import OutputPort, StampedMessage
from sysuq_ros.tracking.fitted_file import read_score_map
from sysuq_ros.tracking.score_calibration import MAPPED_TOPIC

CONFIDENT_SCORE = 0.5


class DetectorNodeSettings(Settings):
    fitted: Path | None = Field(None, description="A file from `sysuq tune`, to publish `mapped_detections` too.")


class DetectorNode(InferenceNode):
    """`detections` always has raw scores, which the monitor and the tracker need. Mapped ones have their own topic."""

    settings_models = (*InferenceNode.settings_models, DetectorNodeSettings)

    def __init__(self, host: ManagedNode) -> None:
        super().__init__(host, "detector")
        self._truncated_frame_count = 0  # frames in which max_detections may have dropped a confident detection
        self._truncated_at = -inf  # steady seconds
        self._score_map = None
        if fitted_path := self.read_settings(DetectorNodeSettings).fitted:
            self._score_map, fitted_provenance = read_score_map(fitted_path)
            check_origins(self.model.provenance, {str(fitted_path): fitted_provenance})
            self._score_map.apply(EXAMPLE_BOXES)  # compile now
            self._mapped_output = create_box_output(self, MAPPED_TOPIC)
            model_info = ModelInfo(provenance=self.model.provenance, has_mapped_scores=True)
            publish_model_info(self, self._mapped_output, model_info)

    def create_output(self) -> OutputPort:
        return create_box_output(self, "detections")

    def publish_result(self, message: StampedMessage) -> None:
        boxes = message.value.as_boxes(self.model.classes)
        if len(boxes) >= self.model_settings.max_detections and boxes.score.min() >= CONFIDENT_SCORE:
            self._truncated_frame_count += 1
            self._truncated_at = time.monotonic()
        self.output.publish(message._replace(value=boxes))
        if self._score_map:
            self._mapped_output.publish(message._replace(value=self._score_map.apply(boxes)))

    def get_statuses(self) -> Iterator[Status]:
        yield from super().get_statuses()
        yield self._get_filter_status()
        if self._score_map:
            topic = self._mapped_output.topic
            yield Status("score map", OK, f"publishing mapped scores on {topic}", {"topic": topic})

    def _get_filter_status(self) -> Status:
        """Return a warning if a parameter drops confident detections."""
        settings = self.model_settings
        values = {"frames cut at max_detections": self._truncated_frame_count}
        if time.monotonic() - self._truncated_at < RECENT_WINDOW_S:
            summary = f"confident detections fill max_detections={settings.max_detections}, so more may be dropped"
            return Status("filters", WARN, f"{summary}: raise it", values)
        if settings.min_score > CONFIDENT_SCORE:
            summary = (
                f"min_score={settings.min_score:g} drops confident detections: set it to {CONFIDENT_SCORE} or less"
            )
            return Status("filters", WARN, summary, values)
        return Status("filters", OK, "no confident detection is dropped", values)
