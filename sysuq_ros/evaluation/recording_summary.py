"""The `recordings` section of results.json: the contents of each recording, and the warnings about it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sysuq_ros.core.files import hash_files
from sysuq_ros.core.serialization import UserMessage
from sysuq_ros.recordings.recording import RecordingMetadata

NO_OBJECTS_WARNING = "it has no objects, so its own false-positive rate is per frame, and it has no miss rate or MOTP"


@dataclass(frozen=True)
class RecordingSummary:
    name: str
    path: str
    sha256: str
    frames: int
    labelled_frames: int
    seconds: float
    first_stamp_ns: int
    objects: int  # labelled boxes
    detections: int
    used: dict[str, str]  # the topic or file of each stream
    image_size: tuple[int, int] | None  # as declared, or else of the first image
    stills: bool
    notes: list[UserMessage]

    @classmethod
    def from_metadata(
        cls, metadata: RecordingMetadata, truth_count: int, detection_count: int, warnings: Sequence[str]
    ) -> "RecordingSummary":
        if metadata.labelled_mask.any() and not truth_count:
            warnings = [*warnings, NO_OBJECTS_WARNING]
        return cls(
            name=metadata.name,
            path=str(metadata.path),
            sha256=hash_files(metadata.files) if metadata.files else metadata.fingerprint,
            frames=len(metadata.stamps_ns),
            labelled_frames=int(metadata.labelled_mask.sum()),
            seconds=float(metadata.times_s[-1] - metadata.times_s[0]),
            first_stamp_ns=int(metadata.stamps_ns[0]),
            objects=truth_count,
            detections=detection_count,
            used=metadata.stream_origins,
            image_size=metadata.get_image_size(),
            stills=metadata.is_image_dataset,
            notes=list(warnings),
        )
