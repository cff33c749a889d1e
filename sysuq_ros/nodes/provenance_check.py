"""Compares the provenance of a calibration or a fitted tracker with the live input."""

import numpy as np

from sysuq_ros.core.boxes import Boxes
from sysuq_ros.core.errors import InputError, format_options_as_parameters
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.messages.cdr import NS_PER_SECOND
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.diagnostics import ERROR, OK, WARN, Status
from sysuq_ros.ros.model_info import ModelInfo, get_local_model_info, subscribe_model_info
from sysuq_ros.ros.ports import InputPort

MIN_PERIOD_COUNT = 10  # to estimate the frame rate
MIN_SCORE_COUNT = 500  # to take the lowest score as the detector's threshold
MAX_SCORE_COUNT = 50_000  # after which scores are no longer inspected


class ProvenanceCheck:
    """The built-in detector and classifier publish their `ModelInfo`. Of any other model, only its messages are known.

    Args:
        node: The node that uses the artifact.
        expected: The provenance that the artifact records.
        artifact_name: The artifact's name in messages, such as "the calibration".
        port: The input with the model's outputs. Another model behind it in this process raises InputError.
    """

    def __init__(self, node: BaseNode, expected: Provenance, artifact_name: str, port: InputPort) -> None:
        self.mismatch_cause: str | None = None  # why the artifact does not apply to the model
        self._expected = expected
        self._artifact_name = artifact_name
        self._port = port
        self._reported = Provenance()
        self._checked_classes: tuple[str, ...] = ()
        self._lowest_score = 1.0
        self._score_count = 0
        if model_info := get_local_model_info(node, port):
            expected.check_model(artifact_name, model_info.provenance.model_sha256, model_info.provenance.classes)
            expected.check_pipeline(artifact_name, model_info.provenance)
        subscribe_model_info(node, port, self._handle_model_info)

    def check_detections(self, detections: Boxes) -> None:
        """Track the lowest score, and raise InputError for a class that the artifact was made without."""
        if detections.classes != self._checked_classes:
            self._expected.check_model(self._artifact_name, None, detections.classes)
            self._checked_classes = detections.classes
        if len(detections) and self._score_count < MAX_SCORE_COUNT:
            self._lowest_score = min(self._lowest_score, float(detections.score.min()))
            self._score_count += len(detections)

    def get_status(self) -> Status:
        if self.mismatch_cause:
            return Status("conditions", ERROR, self.mismatch_cause)
        if differences := self._expected.describe_differences(self._estimate_provenance()):
            return Status("conditions", WARN, f"{self._artifact_name} was {'; '.join(differences)}")
        return Status("conditions", OK, f"no known condition differs from when {self._artifact_name} was made")

    def _estimate_provenance(self) -> Provenance:
        """Return the reported provenance, completed by what the messages show."""
        estimates = {}
        periods_ns = np.diff([message.stamp_ns for message in list(self._port.recent_messages)])
        if (periods_ns > 0).sum() > max(len(periods_ns) / 2, MIN_PERIOD_COUNT):
            estimates["frame_rate"] = NS_PER_SECOND / float(np.median(periods_ns))
        if self._reported.min_score is None and self._score_count >= MIN_SCORE_COUNT:
            estimates["min_score"] = self._lowest_score
        return self._reported.model_copy(update=estimates)

    def _handle_model_info(self, model_info: ModelInfo) -> None:
        self._reported = model_info.provenance
        self.mismatch_cause = self._find_mismatch(model_info)

    def _find_mismatch(self, model_info: ModelInfo) -> str | None:
        if model_info.has_mapped_scores:
            return f"{self._artifact_name} takes raw scores, and {self._port.topic} has mapped ones: use detections"
        try:
            self._expected.check_model(self._artifact_name, model_info.provenance.model_sha256, ())
            self._expected.check_pipeline(self._artifact_name, model_info.provenance)
        except InputError as error:
            return format_options_as_parameters(str(error))
        return None
