"""The digest and the metadata of an ONNX file. This module does not load ONNX Runtime.

The metadata keys are this package's `layout`, `classes`, `imgsz` and `trained_on`, or those that Ultralytics and
RF-DETR write.
"""

import ast
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, TypeAdapter, ValidationError

from sysuq_ros.core.box_scaling import ImageSize
from sysuq_ros.core.errors import InputError, summarize_error
from sysuq_ros.core.files import hash_files
from sysuq_ros.core.stored_signature import StoredSignature

EXTERNAL_DATA_KEY = b"\n\x08location"  # the protobuf encoding of the key that names an external weight file
RFDETR_KEY = "rfdetr_inference"
MAX_CLASS_INDEX = 100_000


class RfdetrMetadata(BaseModel):
    """The keys of RFDETR_KEY that affect a prediction."""

    model_config = ConfigDict(defer_build=True)

    task: str = "detect"
    means: tuple[float, ...] = ()
    stds: tuple[PositiveFloat, ...] = ()
    resize_antialias: bool = False
    class_names: tuple[str, ...] = ()
    class_id_to_name: dict[int, str] = {}
    num_classes: int = Field(0, le=MAX_CLASS_INDEX)
    num_select: int | None = Field(None, ge=0)

    def get_class_names(self) -> tuple[str, ...] | None:
        return _list_class_names(self.class_id_to_name or dict(enumerate(self.class_names)), self.num_classes)


def hash_model(path: Path) -> str:
    """Return the SHA-256 of the graph and its external weight files, so that new weights give a new digest."""
    return hash_files([path, *_list_weight_files(path)])


def make_load_error(path: Path, cause: Exception) -> InputError:
    return InputError(f"the model {path} cannot be loaded ({summarize_error(cause)}): export it to ONNX again")


def _list_weight_files(path: Path) -> list[Path]:
    if path.stat().st_size == 0:  # mmap rejects an empty file
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(EXTERNAL_DATA_KEY) < 0:  # much faster than parsing the graph
            return []
    import onnx

    try:
        graph = onnx.load(path, load_external_data=False)
    except Exception as error:  # protobuf's exceptions have no common base class
        raise make_load_error(path, error) from None
    files = [path.parent / location for location in sorted(set(_iter_external_locations(graph)))]
    if missing_files := [file for file in files if not file.is_file()]:
        raise InputError(f"{path} stores its weights in {missing_files[0]}, which does not exist: copy that file too")
    return files


def _iter_external_locations(message: Any) -> Iterator[str]:
    """Yield the external file of each tensor in a protobuf `message`, including its nodes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _iter_external_locations(child)


def get_detector_layout(metadata: Mapping[str, str]) -> str | None:
    """Return the layout name that `metadata` determines, or None if it is missing or ambiguous."""
    if metadata.get("task", "detect") != "detect":
        raise InputError(f"the model's task is '{metadata['task']}': export a detection model")
    if "layout" in metadata:
        return metadata["layout"]
    if RFDETR_KEY in metadata:
        return "rfdetr"
    if metadata.get("author") != "Ultralytics" or "end2end" not in metadata:
        return None
    # Ultralytics has exported RT-DETR in two layouts with identical metadata.
    if "rtdetr" in (metadata.get("head", "") + metadata.get("description", "")).lower().replace("-", ""):
        return None
    export_arguments = _parse_literal(metadata, "args")
    has_nms = isinstance(export_arguments, dict) and export_arguments.get("nms") is True
    return "yolo_end2end" if metadata["end2end"] == "True" or has_nms else "yolov8"


def get_class_names(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    names = _parse_literal(metadata, "classes") or _parse_literal(metadata, "names")
    if isinstance(names, dict):
        return _list_class_names({int(key): name for key, name in names.items() if str(key).isdecimal()}, 0)
    return tuple(map(str, names)) if isinstance(names, list) else None


def _list_class_names(name_by_index: Mapping[int, object], min_count: int) -> tuple[str, ...] | None:
    """Return the name of each class index. An index without one, as in COCO's 91 ids, is its own name."""
    if not name_by_index or max(name_by_index) > MAX_CLASS_INDEX:
        return None
    return tuple(str(name_by_index.get(index, index)) for index in range(max(max(name_by_index) + 1, min_count)))


def read_rfdetr_metadata(metadata: Mapping[str, str]) -> RfdetrMetadata | None:
    if RFDETR_KEY not in metadata:
        return None
    try:
        rfdetr = RfdetrMetadata.model_validate_json(metadata[RFDETR_KEY])
    except ValidationError as error:
        details = error.errors()[0]
        reason = " ".join((*map(str, details["loc"]), details["msg"]))
        raise InputError(f"the model's metadata {RFDETR_KEY} is invalid ({reason}): export it again") from None
    if rfdetr.task not in ("detect", "segment"):
        raise InputError(f"the model's task is '{rfdetr.task}': export a detection model")
    return rfdetr


def get_input_size(metadata: Mapping[str, str]) -> ImageSize | None:
    """Return the width and height from `imgsz`, which lists the height first."""
    size = _parse_literal(metadata, "imgsz")
    return (int(size[1]), int(size[0])) if isinstance(size, list) and len(size) == 2 else None


def get_stride(metadata: Mapping[str, str]) -> int:
    """Return the network's largest stride, or 1 if it is unknown."""
    stride = _parse_literal(metadata, "stride")
    return stride if isinstance(stride, int) else 1


def get_training_extents(metadata: Mapping[str, str]) -> list[Any]:
    """Return the extents of the recordings that `sysuq train` used."""
    return _parse_literal(metadata, "trained_on") or []


def get_training_signatures(metadata: Mapping[str, str]) -> list[StoredSignature]:
    """Return the signatures of the recordings that `sysuq train` used."""
    try:
        return TypeAdapter(list[StoredSignature]).validate_json(metadata.get("training_signatures", "[]"))
    except ValidationError:
        raise InputError("the model's metadata training_signatures is damaged: export the model again") from None


def _parse_literal(metadata: Mapping[str, str], key: str) -> Any:
    """Return the Python literal under `key`, or None if it is missing or malformed."""
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return None
