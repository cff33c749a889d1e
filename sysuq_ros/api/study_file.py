"""Parse and validate study files. Their paths are relative to the file, and recording paths may contain wildcards."""

import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from sysuq_ros.api.options import PathArgument, RecordingsArgument
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.settings import read_yaml, validate_settings
from sysuq_ros.datasets.settings import RecordingEntry
from sysuq_ros.evaluation.settings import EvaluationSettings
from sysuq_ros.inference.model_source import PythonModelSource
from sysuq_ros.inference.settings import DetectorSettings
from sysuq_ros.recordings.in_memory import InMemoryRecording
from sysuq_ros.recordings.yolo import is_yolo_content
from sysuq_ros.tracking.fitted_tracker import FittedTracker

MARKER_FILENAMES = ("metadata.yaml", "seqinfo.ini")  # each stands for the directory that contains it


@dataclass(frozen=True)
class StudyFile:
    path: Path
    content: Any  # the parsed YAML, not yet validated

    def has_key(self, key: str) -> bool:
        return isinstance(self.content, dict) and any(str(name).lower() == key for name in self.content)

    def resolve_path(self, path: str | Path) -> Path:
        """Return `path`, which is relative to this file, as a path relative to the working directory."""
        return self.path.parent / Path(path).expanduser()

    @cached_property
    def evaluation_values(self) -> dict[str, Any]:
        """The keys of `EvaluationSettings` that the file sets, validated and with resolved paths."""
        content = self.content
        if isinstance(content, dict) and isinstance(fitted_path := content.get("fitted"), str):
            content = content | {"fitted": {read_fitted_name(self.resolve_path(fitted_path)): fitted_path}}
        settings = validate_settings(_StudySchema, content, self.path)
        values = settings.model_dump(exclude_unset=True)
        if settings.camera_file:
            values["camera_info"] = str(self.resolve_path(settings.camera_file))

        self._resolve_paths(values, ("calibration", "command_folder"))
        if isinstance(model := values.get("detector", {}).get("model"), PythonModelSource):
            values["detector"]["model"] = model.with_directory(self.path.parent)
        else:
            self._resolve_paths(values.get("detector", {}), ("model",))
        self._resolve_paths(values.get("cache", {}), ("folder",))
        self._resolve_paths(values.get("fitted", {}), tuple(values.get("fitted", ())))
        values.setdefault("command_folder", self.path.parent)
        for reader_values in (values.get("streams", {}), *values["recordings"]):
            self._resolve_reader_paths(reader_values)
        values["recordings"] = [
            entry | {"path": path} for entry in values["recordings"] for path in self._expand_pattern(entry["path"])
        ]
        return values

    def _resolve_paths(self, section: dict[str, Any], keys: Iterable[str]) -> None:
        section.update({key: self.resolve_path(section[key]) for key in keys if section.get(key)})

    def _resolve_reader_paths(self, section: dict[str, Any]) -> None:
        self._resolve_paths(section, ("labels", "frame_index"))
        # Any other value of `detections` is a topic, or a file inside the recording.
        detections = section.get("detections") or ""
        if detections.lower().endswith(".json") or (self.path.parent / detections).is_file():
            section["detections"] = str(self.resolve_path(detections).absolute())
        for name, source in section.get("tracks", {}).items():
            path = self.resolve_path(source)
            if path.suffix or path.exists():  # otherwise it is a topic
                section["tracks"][name] = str(path)

    def _expand_pattern(self, pattern: str) -> list[Path]:
        directory = self.path.parent
        pattern = os.path.expanduser(pattern)  # noqa: PTH111
        if (directory / pattern).exists() or not glob.has_magic(pattern):
            return [directory / pattern]
        if not (matches := sorted(glob.glob(pattern, root_dir=directory))):
            raise InputError(f"recordings: nothing matches {directory / pattern}: paths are relative to the study file")
        return [directory / match for match in matches]


@dataclass(frozen=True)
class Study:
    """The positional arguments of a command: recordings, or a study file."""

    paths: list[Path]
    file: StudyFile | None  # the parsed first path, if it is a study file
    in_memory: Mapping[int, InMemoryRecording] = field(default_factory=dict)  # by index in `paths`
    allows_commands: bool = False

    def get_values(self) -> dict[str, Any]:
        """Return the keys of `EvaluationSettings` that the paths determine. The caller must not modify them."""
        if self.file and len(self.paths) == 1:
            return self.file.evaluation_values
        if study_file := self.file or next(filter(None, map(_parse_study_file, self.paths[1:])), None):
            raise InputError(
                f"the study file {study_file.path} is given with other paths: give it alone, and list the recordings "
                "in it"
            )
        entries: list[Any] = list(self.paths)
        for index, recording in self.in_memory.items():
            entries[index] = {"path": recording.path, "name": recording.name, "in_memory": recording}
        return {"recordings": entries}


def load_study(recordings: RecordingsArgument, allow_commands: bool = False) -> Study:
    """Normalize the paths in `recordings`, and parse the first if it is a study file."""
    items = [recordings] if isinstance(recordings, str | PathLike | InMemoryRecording) else list(recordings)
    paths = normalize_paths(item.path if isinstance(item, InMemoryRecording) else item for item in items)
    in_memory = {index: item for index, item in enumerate(items) if isinstance(item, InMemoryRecording)}
    return Study(paths, None if 0 in in_memory else _parse_study_file(paths[0]), in_memory, allow_commands)


def normalize_paths(recordings: PathArgument | Iterable[PathArgument]) -> list[Path]:
    """Return `recordings` as a non-empty list, with each marker file replaced by its directory."""
    paths = [Path(recordings)] if isinstance(recordings, str | PathLike) else list(map(Path, recordings))
    if not paths:
        raise InputError("no recording was given: check the path or the wildcard")
    return [path.parent if path.name in MARKER_FILENAMES else path for path in paths]


def read_fitted_name(path: Path) -> str:
    """Return the name of the tracker in the fitted file at `path`, which is its key in the `fitted` setting."""
    return FittedTracker.load(path).name


def _parse_study_file(path: Path) -> StudyFile | None:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return None
    content = read_yaml(path)
    return None if is_yolo_content(content) else StudyFile(path, content)


class _PatternEntry(RecordingEntry):
    path: str  # type: ignore[assignment]  # Path would drop the last slash of `bags/*/`, which matches directories only


class _StudySchema(EvaluationSettings):
    """`EvaluationSettings` before wildcards are expanded and options are applied."""

    recordings: tuple[_PatternEntry, ...] = Field(min_length=1)

    @field_validator("detector")
    @classmethod
    def _resolve_min_score(cls, detector: DetectorSettings) -> DetectorSettings:
        """Disable the inherited validator of this name, since an option may still add a model."""
        return detector
