"""injector_node: copies image_raw to image, through a perturbation that can be changed while the node runs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import Field

from sysuq_ros.core.settings import Settings, validate_settings
from sysuq_ros.messages.images import LazyImage
from sysuq_ros.perturbations.perturbation import Perturbation
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.diagnostics import OK, WARN, Status
from sysuq_ros.ros.images import create_image_output, subscribe_image
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.ports import StampedMessage


class InjectorSettings(Settings):
    kind: str = Field("gaussian_noise", description="The perturbation type. It can be changed while running.")
    amount: float = Field(0.0, description="In the unit and range of `kind`. It can be changed while running.")
    seed: int = Field(0, ge=0, description="Seeds the random numbers, together with each image's stamp.")

    def create_perturbation(self) -> Perturbation:
        return Perturbation(self.kind, self.amount, seed=self.seed)


class InjectorNode(BaseNode):
    settings_models = (InjectorSettings,)
    live_parameters = ("kind", "amount")

    def __init__(self, host: ManagedNode) -> None:
        super().__init__(host)
        self._settings = self.read_settings(InjectorSettings)
        self._perturbation = self._settings.create_perturbation()
        for is_writeable in (True, False):  # compile now, for decoded arrays and for read-only views of a message
            image = np.zeros((2, 2, 3), np.uint8)
            image.flags.writeable = is_writeable
            Perturbation("gaussian_noise", 0.1)(image)
        self._output = create_image_output(self, "image")
        subscribe_image(self, "image_raw", self._handle_image, use_worker=True)

    def update_parameters(self, values: Mapping[str, Any]) -> None:
        settings = validate_settings(InjectorSettings, {**self._settings.model_dump(), **values}, "")
        self._perturbation = settings.create_perturbation()
        self._settings = settings

    def get_statuses(self) -> Iterator[Status]:
        yield from super().get_statuses()
        perturbation = self._perturbation
        values = {"kind": perturbation.kind, "amount": perturbation.amount}
        if perturbation.is_active:
            yield Status("perturbation", WARN, f"altering images: {perturbation.kind} {perturbation.amount:g}", values)
        else:
            yield Status("perturbation", OK, "passing images unchanged", values)

    def _handle_image(self, message: StampedMessage) -> None:
        perturbation = self._perturbation  # another thread can replace it
        image = message.value
        pixels = perturbation(image.decode(), message.stamp_ns)
        if perturbation.is_active:
            image = LazyImage(lambda: pixels, encoding=image.encoding, bit_depth=image.bit_depth)
        self._output.publish(message._replace(value=image))
