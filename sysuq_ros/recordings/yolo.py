"""Read a YOLO dataset's data.yaml: the images of one split, their label files and the class names."""

from dataclasses import dataclass
from pathlib import Path

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import read_text
from sysuq_ros.core.settings import read_yaml
from sysuq_ros.recordings.image_directory import filter_image_files
from sysuq_ros.recordings.labels.files import list_visible_files
from sysuq_ros.recordings.labels.yolo import YoloSchema, normalize_keys

UNSUPPORTED_IMAGE_SUFFIXES = (".avif", ".dng", ".heic", ".heif", ".jp2", ".mpo")  # Ultralytics reads these


@dataclass(frozen=True)
class YoloDataset:
    image_files: list[Path]
    schema: YoloSchema
    warnings: tuple[str, ...]
    link_targets: dict[Path, Path]  # the resolved path of each directory of the split that is behind a link

    def find_label_files(self) -> dict[int, Path]:
        """Return the label files that exist, by image index."""
        paths = map(self._find_label_file, self.image_files)
        return {index: path for index, path in enumerate(paths) if path}

    def _find_label_file(self, image_path: Path) -> Path | None:
        """Return the image's label file. Ultralytics resolves the split's path before it looks for labels."""
        targets = (
            target / image_path.relative_to(link)
            for link, target in self.link_targets.items()
            if image_path.is_relative_to(link)
        )
        return next(filter(Path.is_file, map(_get_label_path, (*targets, image_path))), None)


def is_yolo_dataset(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and path.is_file() and is_yolo_content(read_yaml(path))


def is_yolo_content(content: object) -> bool:
    """Return whether the parsed YAML `content` describes a YOLO dataset, as opposed to a study."""
    keys = normalize_keys(content).keys()
    return bool(keys & {"names", "nc"}) and "recordings" not in keys


def read_yolo_dataset(path: Path, split: str) -> YoloDataset:
    config = normalize_keys(read_yaml(path))
    config.setdefault("val", config.get("validation"))
    if not (entries := config.get(split.lower())):
        raise InputError(f"{path} has no split `{split}`: add it, or choose another with `split=`")
    files = []
    link_targets = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        entry_path = _resolve_entry(str(entry), str(config.get("path") or ""), path)
        files += list_visible_files(entry_path) if entry_path.is_dir() else _read_image_list(entry_path)
        if entry_path.is_dir() and entry_path.resolve() != entry_path.absolute():
            link_targets[entry_path] = entry_path.resolve()
    files = list(dict.fromkeys(files))
    warnings = []
    if unsupported := [file.name for file in files if file.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES]:
        warnings.append(
            f"{len(unsupported)} images such as {unsupported[0]} are of an unsupported type and were excluded: "
            "convert them to JPEG or PNG"
        )
    if not (image_files := filter_image_files(files)):
        raise InputError(f"the split `{split}` of {path} contains no images: {next(iter(warnings), 'check its path')}")
    return YoloDataset(image_files, YoloSchema.from_config(config, path), tuple(warnings), link_targets)


def _resolve_entry(entry: str, root: str, config_path: Path) -> Path:
    """Return the first existing interpretation of `entry`.

    Ultralytics resolves `root` against the working directory. It may also refer to the machine that wrote the file,
    and Roboflow prefixes ../ to paths next to the file.
    """
    entry = entry.replace("\\", "/")
    directory = config_path.parent
    candidates = [directory / root / entry, directory / entry, directory / entry.removeprefix("../")]
    if Path(root) != Path():
        candidates.insert(1, Path(root, entry))
    if path := next(filter(Path.exists, candidates), None):
        return path
    raise InputError(f"{config_path} refers to {candidates[0]}, which does not exist: correct `path`")


def _read_image_list(path: Path) -> list[Path]:
    """Return the listed files. CVAT prefixes data/, and Ultralytics starts at the working directory except for ./"""
    files = []
    for line_number, line in enumerate(read_text(path).replace("\\", "/").splitlines(), 1):
        if name := line.strip():
            candidates = (path.parent / name, path.parent / name.removeprefix("data/"), Path(name))
            if not (file := next(filter(Path.is_file, candidates[: 1 if name.startswith("./") else None]), None)):
                raise InputError(f"{path}, line {line_number}: {name} does not exist: correct or remove the line")
            files.append(file)
    return files


def _get_label_path(image_path: Path) -> Path:
    """Replace the last `images` directory with `labels`, and the suffix with .txt."""
    prefix, separator, remainder = f"/{image_path.as_posix()}".rpartition("/images/")
    return Path(f"{prefix}/labels/{remainder}"[1:] if separator else image_path).with_suffix(".txt")
