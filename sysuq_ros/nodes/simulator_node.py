"""simulator_node: publishes the simulated runway's camera images, ground truth and outline."""

from collections.abc import Iterator
from itertools import count

from geometry_msgs.msg import PolygonStamped
from pydantic import Field

from sysuq_ros.core.settings import NameList, Settings
from sysuq_ros.messages.polygons import encode_polygon
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.detection_ports import create_box_output
from sysuq_ros.ros.diagnostics import OK, Status
from sysuq_ros.ros.images import cache_pixels, create_image_output
from sysuq_ros.ros.lifecycle import ManagedNode
from sysuq_ros.ros.ports import OutputPort, StampedMessage
from sysuq_ros.simulation.landings import DEFAULT_LIVE_LANDINGS, FRAME_COUNT, FRAME_RATE_HZ, get_landing
from sysuq_ros.simulation.world import World, render_jpeg


class SimulatorSettings(Settings):
    landings: NameList = Field(
        DEFAULT_LIVE_LANDINGS, min_length=1, description="The landings to simulate, in an endless loop."
    )
    frame_id: str = Field("camera_optical", description="The header.frame_id of every message.")


class SimulatorNode(BaseNode):
    settings_models = (SimulatorSettings,)

    def __init__(self, host: ManagedNode) -> None:
        super().__init__(host)
        self._settings = self.read_settings(SimulatorSettings)
        self._worlds = [World(get_landing(name)) for name in self._settings.landings]
        self._frame_counter = count()
        self._world = self._worlds[0]
        self._world.render_image(0)  # compile now
        self._outline_output = OutputPort(self, "runway", PolygonStamped, lambda message: encode_polygon(*message))
        self._ground_truth_output = create_box_output(self, "ground_truth")
        self._image_output = create_image_output(self, "image_raw")
        self.add_timer(1 / FRAME_RATE_HZ, self._publish_frame)

    def get_statuses(self) -> Iterator[Status]:
        yield Status("world", OK, f"simulating {self._world.landing.name}", {"rate (Hz)": FRAME_RATE_HZ})

    def _publish_frame(self) -> None:
        landing_index, frame_index = divmod(next(self._frame_counter), FRAME_COUNT)
        self._world = world = self._worlds[landing_index % len(self._worlds)]
        header = self.get_time_ns(), self._settings.frame_id
        self._outline_output.publish(StampedMessage(*header, world.get_runway_outline(frame_index)))
        self._ground_truth_output.publish(StampedMessage(*header, world.get_ground_truth(frame_index)))
        self._image_output.publish(StampedMessage(*header, cache_pixels(render_jpeg(world, frame_index))))
