"""The tracker node's zones: builds them from its parameters, also while it runs, with their topics and flags."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from std_msgs.msg import Bool

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import NameList, Settings, validate_settings
from sysuq_ros.nodes.camera_source import CameraSource
from sysuq_ros.nodes.live_zone import LiveZone
from sysuq_ros.nodes.outline_source import OutlineSource, OutlineTopic
from sysuq_ros.ros.base_node import BaseNode
from sysuq_ros.ros.topics import TopicPublisher
from sysuq_ros.tracking.advisory import AdvisorySettings, AdvisoryStateMachine
from sysuq_ros.tracking.box_margins import BoxMargins
from sysuq_ros.tracking.zone_names import RUNWAY, ZONE_FLAG_TOPIC
from sysuq_ros.tracking.zones import (
    CoordinateList,
    ZoneSettings,
    check_camera_pose,
    describe_unknown_class,
    validate_zone_names,
)


def _validate_names(names: tuple[str, ...]) -> tuple[str, ...]:
    validate_zone_names(names)
    return names


class ZoneListSettings(Settings):
    zones: Annotated[NameList, AfterValidator(_validate_names)] = Field(
        (), description="The names of the zones. Each has the parameters NAME.polygon, NAME.classes and so on."
    )
    runway_polygon: CoordinateList = Field(
        (), description="A fixed outline of the zone `runway` as x, y, x, y... in pixels, which replaces its topic."
    )
    max_outline_age: float = Field(0.5, ge=0, description="Seconds after which an outline is stale.")


class ZoneSet:
    """The runway is a zone even if `zones` does not list it, from the first message on its topic.

    Args:
        node: The tracker node.
        margins: Those of its tracker.
        camera_source: None without a camera pose.
        on_outline: Called after each outline.
    """

    def __init__(
        self,
        node: BaseNode,
        margins: BoxMargins | None,
        camera_source: CameraSource | None,
        on_outline: Callable[[], None],
    ) -> None:
        self.zones: dict[str, LiveZone] = {}
        self.flags: dict[str, TopicPublisher] = {}  # for each of `zones`
        self._node = node
        self._margins = margins
        self._camera_source = camera_source
        self._on_outline = on_outline
        self._advisory_settings = node.read_settings(AdvisorySettings)
        self._max_age_s = node.read_settings(ZoneListSettings).max_outline_age
        self._topics: dict[str, OutlineTopic] = {}  # by the name before remapping
        self._unlisted_runway: LiveZone | None = None  # until its first message
        node.add_reset_callback(self._reset)

    @property
    def has_new_runway(self) -> bool:
        """Whether a message has arrived on the runway's topic, and the runway is not yet a zone."""
        return self._unlisted_runway is not None and self._topics[RUNWAY].has_received

    def configure(self, new_values: Mapping[str, Any], tracked_classes: tuple[str, ...]) -> None:
        """Apply the node's parameters with `new_values`. A zone whose settings are unchanged keeps its state.

        Raise InputError before any change if they are invalid. `tracked_classes` are empty if unknown.
        """
        settings_by_name = self._read_settings(new_values, tracked_classes)
        is_runway_listed = RUNWAY in settings_by_name
        if not is_runway_listed:
            settings_by_name = {RUNWAY: ZoneSettings(), **settings_by_name}
        zones = {}
        for name, settings in settings_by_name.items():
            zone = self.zones.get(name)
            zones[name] = zone if zone and zone.settings == settings else self._create_zone(name, settings)
        used_topics = [zone.source.topic for zone in zones.values()]
        for name in [name for name, topic in self._topics.items() if topic not in used_topics]:
            del self._topics[name]
            self._node.unsubscribe(name)
        self._unlisted_runway = None if is_runway_listed else zones.pop(RUNWAY)
        self._set_zones({**self._take_runway(), **zones} if self.has_new_runway else zones)

    def add_runway(self) -> None:
        """Make the runway a zone. It requires `has_new_runway`."""
        self._set_zones({**self._take_runway(), **self.zones})

    def is_outline_pending(self, stamp_ns: int) -> bool:
        """Return whether a message that a zone needs for the frame at `stamp_ns` can still arrive."""
        if self._unlisted_runway and (
            not self.zones or self._node.host.count_publishers(self._topics[RUNWAY].port.topic)
        ):
            return True
        return any(zone.source.is_pending(stamp_ns) for zone in self.zones.values())

    def get_setup_hint(self) -> str | None:
        """Return how to define a zone, if there is none or one has never had an outline."""
        if not self.zones:
            return "add one with the parameters zones and NAME.polygon, or set advisory:=false"
        for name, zone in self.zones.items():
            if (topic := zone.source.topic) and not topic.has_received:
                return f"publish the outline on {topic.port.topic}, or set {name}.polygon"
        return None

    def _read_settings(
        self, new_values: Mapping[str, Any], tracked_classes: tuple[str, ...]
    ) -> dict[str, ZoneSettings]:
        parameters = self._node.host.node_parameters
        zones: dict[str, ZoneSettings] = parameters.read_group(new_values)
        if polygon := parameters.read(ZoneListSettings, new_values).runway_polygon:
            values = zones[RUNWAY].model_dump(exclude_defaults=True) if RUNWAY in zones else {}
            if conflicts := values.keys() & {"polygon", "topic", "units"}:
                raise InputError(f"both runway_polygon and runway.{min(conflicts)} are given: remove one")
            zones[RUNWAY] = validate_settings(ZoneSettings, {**values, "polygon": polygon}, "runway_polygon")
        check_camera_pose(zones, self._camera_source is not None)
        for name, zone in zones.items():
            if tracked_classes and (class_name := zone.find_unknown_class(tracked_classes)):
                raise InputError(describe_unknown_class(name, class_name, tracked_classes))
            if not zone.polygon and (topic := zone.get_topic(name)) not in self._topics:
                self._node.check_topic_name(topic)
        return zones

    def _create_zone(self, name: str, settings: ZoneSettings) -> LiveZone:
        topic = settings.get_topic(name)
        if not settings.polygon and topic not in self._topics:
            self._topics[topic] = OutlineTopic(self._node, topic, self._max_age_s, self._on_outline)
        source = OutlineSource(
            settings.vertices if settings.polygon else self._topics[topic],
            self._camera_source if settings.is_metric else None,
        )
        timeout_s = self._node.common_settings.timeout
        return LiveZone(
            name, settings, source, AdvisoryStateMachine(self._advisory_settings, timeout_s, self._margins, name)
        )

    def _take_runway(self) -> dict[str, LiveZone]:
        runway, self._unlisted_runway = self._unlisted_runway, None
        assert runway
        return {RUNWAY: runway}

    def _set_zones(self, zones: dict[str, LiveZone]) -> None:
        host = self._node.host
        for name in self.zones.keys() - zones.keys():
            host.release_heartbeat(ZONE_FLAG_TOPIC.format(name))
        self.flags = {name: host.acquire_heartbeat(ZONE_FLAG_TOPIC.format(name), Bool, True) for name in zones}
        self.zones = zones

    def _reset(self) -> None:
        for topic in self._topics.values():
            topic.clear()
        for zone in self.zones.values():
            zone.state_machine.restart_warm_up()
