"""The date, version, model and input size of a run, which results.json stores as `provenance`."""

from dataclasses import dataclass
from datetime import date

from sysuq_ros import __version__
from sysuq_ros.datasets.dataset import Dataset


@dataclass(frozen=True)
class RunMetadata:
    date: str
    version: str
    model: str | None  # the file's name; None for recorded detections
    model_sha256: str | None
    recordings: int
    frames: int
    stills: bool  # whether every recording is an image dataset

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "RunMetadata":
        model = dataset.model
        return cls(
            date=date.today().isoformat(),
            version=__version__,
            model=model.name if model else None,
            model_sha256=model.sha256 if model else None,
            recordings=len(dataset),
            frames=sum(len(metadata.stamps_ns) for metadata in dataset.metadata),
            stills=all(metadata.is_image_dataset for metadata in dataset.metadata),
        )

    def __str__(self) -> str:
        if self.stills:
            size = f"{self.frames:,} {'image' if self.frames == 1 else 'images'}"
        else:
            size = (
                f"{self.recordings:,} {'recording' if self.recordings == 1 else 'recordings'}, {self.frames:,} frames"
            )
        source = self.model or "Detections as recorded"
        if self.model_sha256:
            source += f", SHA-256 {self.model_sha256:.12}"
        return f"{self.date} · sysuq_ros {self.version} · {source} · {size}"
