"""Read what a study's zones need from a recording: their outline topics and the camera's CameraInfo."""

from functools import cached_property
from pathlib import Path, PurePosixPath

from sysuq_ros.core.arrays import FloatArray
from sysuq_ros.core.errors import InputError
from sysuq_ros.messages.camera_info import CameraInfo, decode_camera_info
from sysuq_ros.messages.cdr import CdrReader, is_same_frame_id
from sysuq_ros.messages.definitions import CAMERA_INFO, POLYGON
from sysuq_ros.recordings.bag_reader import read_first_frame_id, read_outlines
from sysuq_ros.recordings.bag_storage import Bag
from sysuq_ros.recordings.reader import ContainerType, detect_container_type
from sysuq_ros.recordings.source import ReaderSettings, Source
from sysuq_ros.tracking.ground_camera import GroundCamera
from sysuq_ros.tracking.lens import read_camera_file
from sysuq_ros.tracking.outlines import Outlines, is_polygon
from sysuq_ros.tracking.zone_names import RUNWAY
from sysuq_ros.tracking.zones import ZoneLayout, ZoneLayoutSettings, ZoneSettings, check_camera_pose, is_in_image

STAMP_END_OFFSET = 12  # in a serialized message with a header, in ROS 1 and in ROS 2


def read_zone_layout(source: Source, settings: ZoneLayoutSettings, reader_settings: ReaderSettings) -> ZoneLayout:
    """Return the zones and the camera of `settings` for the recording `source`."""
    check_camera_pose(settings.zones, settings.camera_pose is not None)
    reader = _ZoneReader(source, settings, reader_settings)
    camera = reader.read_camera() if settings.camera_pose else None
    outlines = {name: reader.read_zone(name, zone, camera) for name, zone in settings.zones.items()}
    return ZoneLayout(settings.zones, outlines, camera)


class _ZoneReader:
    def __init__(self, source: Source, settings: ZoneLayoutSettings, reader_settings: ReaderSettings) -> None:
        self._source = source
        self._settings = settings
        self._reader_settings = reader_settings

    def read_camera(self) -> GroundCamera:
        source, path = self._source, self._settings.camera_file
        info = read_camera_file(Path(str(path).replace("{recording}", source.name))) if path else self._read_info()
        try:
            return self._settings.create_camera(info, source.image_size)
        except InputError as error:
            raise InputError(f"{source.path}: {error}") from None

    def read_zone(self, name: str, zone: ZoneSettings, camera: GroundCamera | None) -> Outlines:
        """Return the zone's outlines in pixels."""
        source = self._source
        if name == RUNWAY and zone.polygon and self._reader_settings.runway_polygon:
            raise InputError("both `runway_polygon=` and the polygon of the zone 'runway' are given: remove one")
        if zone.polygon:
            outlines = Outlines(None, [zone.vertices])
        elif name == RUNWAY and source.outlines and not (zone.topic or zone.is_metric):
            outlines = source.outlines
        else:
            outlines = self._read_topic(name, zone)
        if camera and zone.is_metric:
            outlines = _project_outlines(outlines, camera)
        if zone.polygon and not is_in_image(outlines.polygons[0], source.image_size):
            raise InputError(
                f"the zone '{name}' is outside the camera's view in {source.path}: check its polygon and its units"
                + (", and camera_pose" if zone.is_metric else "")
            )
        return outlines

    @cached_property
    def _bag(self) -> Bag | None:
        path = self._source.path
        return Bag(path, self._reader_settings.salvage) if detect_container_type(path) is ContainerType.BAG else None

    def _get_camera_frame_id(self, bag: Bag) -> str:
        stream = self._source.detections or self._source.images
        topic = stream.origin.partition(",")[0] if stream else ""
        return self._reader_settings.frame_id or read_first_frame_id(bag, topic)

    def _read_topic(self, name: str, zone: ZoneSettings) -> Outlines:
        requested = zone.get_topic(name)
        topics = _match_topics(self._bag.list_topics([POLYGON]), requested) if self._bag else []
        if not self._bag or len(topics) != 1:
            problem = f"several topics ({', '.join(topics)}) match" if topics else "no PolygonStamped topic matches"
            raise InputError(
                f"{self._source.path}: {problem} '{requested}': give the zone '{name}' a polygon, or its full topic"
            )
        frame_id = self._settings.base_frame if zone.is_metric else self._get_camera_frame_id(self._bag)
        outlines, warnings = read_outlines(self._bag, topics[0], self._reader_settings.replay, frame_id)
        if warnings and not any(map(len, outlines.polygons)):
            raise InputError(
                f"{self._source.path}: {warnings[-1]}: check the units of the zone '{name}', and base_frame"
            )
        return outlines

    def _read_info(self) -> CameraInfo:
        bag, path = self._bag, self._source.path
        topics = self._find_info_topics(bag) if bag else []
        if not bag or len(topics) != 1:
            problem = f"several CameraInfo topics ({', '.join(topics)})" if topics else "no CameraInfo of this camera"
            raise InputError(
                f"{path} has {problem}, and camera_pose needs one: set camera_info to its topic or a calibration file"
            )
        is_ros1, frame_id = bag.topics[topics[0]].is_ros1, self._get_camera_frame_id(bag)
        distinct_messages = {bytes(data[STAMP_END_OFFSET:]): data for data in bag.read_topic(topics[0])}
        infos = {
            decode_camera_info(data, is_ros1)._replace(frame_id="")
            for data in distinct_messages.values()
            if is_same_frame_id(CdrReader(data, is_ros1).read_header()[1], frame_id)
        }
        if len(infos) != 1:
            raise InputError(
                f"{path}: {topics[0]} has {len(infos)} different calibrations in the frame '{frame_id}', instead of 1: "
                "set camera_info to another topic or to a calibration file"
            )
        return infos.pop()

    def _find_info_topics(self, bag: Bag) -> list[str]:
        """Return the requested topic, or else that beside the images, or else those in the camera's frame."""
        topics = bag.list_topics([CAMERA_INFO])
        if requested := self._settings.camera_info:
            return _match_topics(topics, requested)
        if images := self._source.images:
            sibling = str(PurePosixPath(images.origin.removesuffix("/compressed")).with_name("camera_info"))
            if sibling in topics:
                return [sibling]
        frame_id = self._get_camera_frame_id(bag)
        return [
            topic
            for topic in topics
            if (data := next(bag.read_topic(topic), None))
            and is_same_frame_id(CdrReader(data, bag.topics[topic].is_ros1).read_header()[1], frame_id)
        ]


def _match_topics(topics: list[str], requested: str) -> list[str]:
    """Return the topic named `requested`, or else those that a relative name resolves to in any namespace."""
    exact_matches = [topic for topic in topics if topic.strip("/") == requested.strip("/")]
    return exact_matches or [topic for topic in topics if topic.endswith(f"/{requested}")]


def _project_outlines(outlines: Outlines, camera: GroundCamera) -> Outlines:
    """Convert `outlines` from the ground to pixels. A topic usually repeats few distinct polygons."""
    projections: dict[bytes, FloatArray] = {}
    for polygon in outlines.polygons:
        if (key := polygon.tobytes()) not in projections:
            projections[key] = camera.project_polygon(polygon) if is_polygon(polygon) else polygon[:0]
    return Outlines(outlines.stamps, [projections[polygon.tobytes()] for polygon in outlines.polygons])
