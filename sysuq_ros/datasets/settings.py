"""Settings that select the recordings of a dataset and the model that runs on them."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, InstanceOf, field_validator

from sysuq_ros.core.cache import ArrayCache
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.option_help import OPTION_HELP
from sysuq_ros.core.settings import NameList
from sysuq_ros.inference.settings import DetectorSettings
from sysuq_ros.recordings.in_memory import InMemoryRecording
from sysuq_ros.recordings.reader import get_recording_name
from sysuq_ros.recordings.source import ReaderSettings
from sysuq_ros.tracking.zones import ZoneLayoutSettings


def compile_group_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"`group_by=` '{pattern}' is not a regular expression ({error}): correct it") from None


class RecordingEntry(ReaderSettings):
    """A recording, with the `streams` settings that it overrides."""

    path: Path
    in_memory: InstanceOf[InMemoryRecording] | None = Field(None, exclude=True)  # if set, `path` is a placeholder
    name: str | None = None
    group: Annotated[str, Field(coerce_numbers_to_str=True, min_length=1)] | None = Field(
        None, description="Recordings with the same group count as one independent unit."
    )
    tags: NameList = Field(
        (), description="Words such as night or rain. The report scores the recordings of each together."
    )


class DatasetSettings(ZoneLayoutSettings):
    recordings: tuple[RecordingEntry, ...] = Field(min_length=1)
    streams: ReaderSettings = ReaderSettings()
    detector: DetectorSettings = Field(DetectorSettings(), validate_default=True)
    class_map: dict[str, str | None] = Field({}, description=OPTION_HELP["class_map"])
    match_iou: float = Field(0.5, gt=0, le=1, description=OPTION_HELP["match_iou"])
    group_by: str | None = Field(None, description=OPTION_HELP["group_by"])
    trust_inputs: bool = Field(False, description=OPTION_HELP["trust_inputs"])
    cache: ArrayCache = ArrayCache()
    scheduler: str | None = Field(None, description=OPTION_HELP["scheduler"])

    @field_validator("recordings", mode="before")
    @classmethod
    def _convert_paths_to_entries(cls, value: Any) -> Any:
        entries = value if isinstance(value, list | tuple) else [value]
        return [{"path": entry} if isinstance(entry, str | Path) else entry for entry in entries]

    @field_validator("group_by")
    @classmethod
    def _validate_group_pattern(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            compile_group_pattern(pattern)
        return pattern

    @field_validator("detector")
    @classmethod
    def _resolve_min_score(cls, detector: DetectorSettings) -> DetectorSettings:
        """Default `min_score` to 0 for recorded detections, so that stored settings show the effective value."""
        if detector.model or "min_score" in detector.model_fields_set:
            return detector
        return detector.model_copy(update={"min_score": 0.0})

    def get_reader_settings(self, entry: RecordingEntry) -> ReaderSettings:
        """Return `streams` with the overrides of `entry` applied."""
        overridden_keys = entry.model_fields_set & ReaderSettings.model_fields.keys()
        return self.streams.model_copy(update={key: getattr(entry, key) for key in overridden_keys})

    def get_single_recording(self) -> RecordingEntry:
        """Return the only recording, or raise InputError if there are several."""
        if len(self.recordings) > 1:
            raise InputError(
                f"this command takes one recording, but `recordings` has {len(self.recordings)}: pass only one"
            )
        return self.recordings[0]

    def get_recording_names(self) -> list[str]:
        """Return a unique name for each recording. Duplicate names get their parent directory as a prefix."""
        names = [entry.name or get_recording_name(entry.path) for entry in self.recordings]
        name_counts = Counter(names)
        names = [
            f"{entry.path.absolute().parent.name}/{name}" if name_counts[name] > 1 else name
            for entry, name in zip(self.recordings, names, strict=True)
        ]
        ((name, count),) = Counter(names).most_common(1)
        if count > 1:
            raise InputError(f"two recordings are called {name}: pass each once, or set `name` in a study file")
        return names
