"""What the detector and the classifier node share: a model that runs on the newest image."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, Field

from sysuq_ros.core.arrays import RgbImage
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.provenance import Provenance
from sysuq_ros.core.settings import Settings
from sysuq_ros.inference.model import Task, load_model
from sysuq_ros.inference.origins import Origins, adopt_preprocessing, find_image_size, read_origins
from sysuq_ros.inference.settings import GPU_HINT, DetectorSettings
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.diagnostics import OK, WARN, Status
from sysuq_ros.ros.images import subscribe_image
from sysuq_ros.ros.lifecycle import ManagedNode, describe_error
from sysuq_ros.ros.model_info import ModelInfo, publish_model_info
from sysuq_ros.ros.ports import OutputPort, StampedMessage
from sysuq_ros.ros.watchdog import NodeFailureError

TEST_IMAGE_SHAPE = (480, 640, 3)
MIN_CONSECUTIVE_FAILURE_COUNT = 3  # until the model is suspected, rather than the images
ARTIFACT_PARAMETERS = ("calibration", "fitted")
REPORTED_PROVENANCE_FIELDS = {"model_sha256", "precision", "min_score"}


class InferenceSettings(Settings):
    threads: int = Field(0, ge=0, le=256, description="Threads for ONNX Runtime on the CPU; 0 uses every core.")


class InferenceNode(BaseNode, ABC):
    settings_models: ClassVar[tuple[type[BaseModel], ...]] = (DetectorSettings, InferenceSettings)

    def __init__(self, host: ManagedNode, task: Task) -> None:
        super().__init__(host)
        origins = self._read_process_origins()
        threads = self.read_settings(InferenceSettings).threads
        # The node that loads a file rejects another model, so only the preprocessing is adopted here.
        self.model_settings = adopt_preprocessing(self.read_settings(DetectorSettings), origins)
        width, height = image_size = find_image_size(origins) or TEST_IMAGE_SHAPE[1::-1]
        self._test_image = np.zeros((height, width, 3), np.uint8)
        self.model = load_model(self.model_settings, threads=threads, task=task, image_size=image_size)
        self._run_test_image()  # a wrong layout fails the configuration, and nothing compiles later
        self._failure_count = 0  # consecutive
        self._first_failure_at = 0.0  # steady seconds
        self.output = self.create_output()
        publish_model_info(self, self.output, ModelInfo(provenance=self.model.provenance))
        subscribe_image(self, "image", self._handle_image, use_worker=True)

    @abstractmethod
    def create_output(self) -> OutputPort: ...

    @abstractmethod
    def publish_result(self, message: StampedMessage) -> None:
        """Publish `message`, whose value is what the model returned."""

    def on_activate(self) -> None:
        self._failure_count = 0

    def get_statuses(self) -> Iterator[Status]:
        yield from super().get_statuses()
        device = self.model.device
        values = {"device": device, "layout": self.model.layout_name, "topic": self.output.topic}
        values |= self.model.provenance.model_dump(include=REPORTED_PROVENANCE_FIELDS, exclude_none=True)
        if gpu_failure := self.model.gpu_failure:
            summary = f"running on the CPU, because CUDA did not load ({gpu_failure}): {GPU_HINT}"
            yield Status("model", WARN, summary, values)
        else:
            yield Status("model", OK, f"running on {device}", values)

    def _read_process_origins(self) -> Origins:
        """Return the provenance of the calibrations and fitted files that the nodes of this process are set to load."""
        origins: dict[str, Provenance] = {}
        for node in self.host.process.nodes:
            with suppress(InputError):  # that node reports its invalid parameter or file
                origins |= read_origins(map(node.node_parameters.get_value, ARTIFACT_PARAMETERS))
        return origins

    def _handle_image(self, message: StampedMessage) -> None:
        self.publish_result(message._replace(value=self._run_model(message.value.decode())))

    def _run_model(self, image: RgbImage) -> Any:
        try:
            result = self.model(image)
        except Exception as error:
            self._handle_model_failure(error)
            raise
        self._failure_count = 0
        return result

    def _handle_model_failure(self, error: Exception) -> None:
        """End the process if the model also fails on the test image, or has failed for `hang_timeout` seconds."""
        if self._failure_count == 0:
            self._first_failure_at = time.monotonic()
        self._failure_count += 1
        if self._failure_count < MIN_CONSECUTIVE_FAILURE_COUNT:
            return
        has_timed_out = time.monotonic() - self._first_failure_at > self.common_settings.hang_timeout
        if has_timed_out or not self._passes_self_test():
            self.host.process.abort(
                NodeFailureError(
                    f"{self.name}: the model failed on {self._failure_count} images in a row ({describe_error(error)})"
                )
            )

    def _passes_self_test(self) -> bool:
        try:
            self._run_test_image()
        except Exception:
            return False
        return True

    def _run_test_image(self) -> None:
        self.model(self._test_image)
